"""The server's errors, and their conversion to and from RFC 9457 problem documents."""

from http import HTTPStatus

from gradwire_engine.core.errors import BusyError, GradwireError, GraphError, LimitError, NonFiniteError
from gradwire_engine.core.validation import ReplySchema
from gradwire_server.logs import logger

PROBLEM_JSON = "application/problem+json"
UNKNOWN_OUTCOME_CODES = ("stopping", "interrupted", "replaced")
"""After an error with one of these codes, a change may or may not have been made."""
EARLY_REJECTION_CODES = ("busy", "too_many", "no_memory", "no_database", "storage_failed", "damaged")
"""These errors can come before the idempotency key is looked up, so they say nothing about an earlier attempt."""


class UnreadableError(GradwireError):
    """The body is not what its content type says."""

    code = "unreadable"


class NotFoundError(GradwireError, LookupError):
    """There is no such session, job, tape or route."""

    code = "not_found"


class UnknownSessionError(NotFoundError):
    code = "unknown_session"


class WrongMethodError(GradwireError):
    code = "wrong_method"


class ConflictError(GradwireError):
    """A change was asked for while a job runs, or an id is taken."""

    code = "conflict"


class StaleError(ConflictError):
    """The session is no longer at the version that a change was meant for."""

    code = "stale"


class AccessError(GradwireError):
    """The caller has no valid key, or the request comes from another site's page."""

    code = "no_key"


class CrossSiteError(AccessError):
    code = "foreign"


class CallerLeftError(GradwireError):
    """The caller disconnected. This error appears only in the log and the metrics."""

    code = "caller_left"


class QuotaError(BusyError):
    """A tenant or a session has used up its quota."""

    code = "too_many"


class StorageError(BusyError):
    """The store could not be written or read, and an operator must repair it."""

    code = "storage_failed"
    retry_after = 300


class ReplacedError(StorageError):
    """Another server has taken this one's place at the store."""

    code = "replaced"
    retry_after = 1


_STATUSES: dict[type[GradwireError], int] = {
    UnreadableError: 400,
    AccessError: 401,
    CrossSiteError: 403,
    NotFoundError: 404,
    WrongMethodError: 405,
    CallerLeftError: 408,
    ConflictError: 409,
    StaleError: 412,
    LimitError: 413,
    GraphError: 422,
    NonFiniteError: 422,
    QuotaError: 429,
    BusyError: 503,
    StorageError: 503,
}
# Python 3.13 renamed these two, and a reply must not depend on the server's Python.
_TITLES = {413: "Request Entity Too Large", 422: "Unprocessable Entity"}


class Problem(ReplySchema):
    status: int
    title: str
    detail: str
    """What was expected and what came, in the caller's names and shapes."""
    code: str
    """A stable name for the kind of error, which programs can test."""
    node: str | None = None
    """The node at fault, if there is one."""
    retry_after: int | None = None
    """For statuses 429 and 503, the seconds after which the request may succeed. It equals the `Retry-After` header."""

    @classmethod
    def of(cls, error: GradwireError) -> "Problem":
        status = next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)
        return cls(
            status=status,
            title=_TITLES.get(status) or HTTPStatus(status).phrase,
            detail=error.detail,
            code=error.code,
            node=error.node,
            retry_after=error.retry_after if isinstance(error, BusyError) else None,
        )

    def error(self) -> GradwireError:
        """Return the exception that a client raises for this problem."""
        kinds = (kind for kind, status in _STATUSES.items() if status == self.status)
        kind = NonFiniteError if self.code == NonFiniteError.code else next(kinds, GradwireError)
        error = kind(self.detail, code=self.code, node=self.node)
        return error.after(self.retry_after) if isinstance(error, BusyError) and self.retry_after else error


def stopping_error() -> BusyError:
    return BusyError("the server is stopping; a repeat with the same Idempotency-Key is safe", code="stopping")


def unknown_outcome_error(detail: str) -> BusyError:
    """Return the error for a retry that was rejected early, after an attempt whose outcome is unknown."""
    return BusyError(f"a first attempt may have been made, and its repeat was refused: {detail}", code="interrupted")


def too_deep_error() -> GraphError:
    return GraphError("the body nests too deeply", code="too_deep")


def too_slow_error(seconds: float) -> LimitError:
    return LimitError(f"the call was stopped after {seconds:g} s, which is the limit", code="too_slow")


def problem_for(error: Exception, **log_fields: object) -> Problem:
    """Return what to tell the caller about any exception. A bug in the server is logged, with these fields."""
    match error:
        case GradwireError():
            return Problem.of(error)
        case MemoryError():
            return Problem.of(LimitError("the server has too little memory for this"))
        case RecursionError():
            logger.warning("the stack ran out", extra=log_fields)
            return Problem.of(too_deep_error())
    logger.error("the server met a fault", exc_info=error, extra=log_fields)
    return Problem.of(GradwireError("this is a fault in the server; its log has more", code="internal"))
