"""Errors as RFC 9457 problem documents, and back."""

from http import HTTPStatus

from gradwire_engine.core.errors import GradwireError, GraphError, LimitError, NonFiniteError
from gradwire_engine.core.validation import Report

PROBLEM_JSON = "application/problem+json"


class UnreadableError(GradwireError):
    """A body that is neither JSON nor MessagePack."""

    code = "unreadable"


class NotFoundError(GradwireError, LookupError):
    """No such session, job, tape or route."""

    code = "not_found"


class WrongMethodError(GradwireError):
    code = "wrong_method"


class ConflictError(GradwireError):
    """A change while a job runs, or an id that is taken."""

    code = "conflict"


_STATUSES: dict[type[GradwireError], int] = {
    UnreadableError: 400,
    NotFoundError: 404,
    WrongMethodError: 405,
    ConflictError: 409,
    LimitError: 413,
    GraphError: 422,
    NonFiniteError: 422,
}


class Problem(Report):
    status: int
    title: str
    detail: str
    """What was expected and what came, in the caller's names and shapes."""
    code: str
    """Stable, for programs."""
    node: str | None = None
    """The node at fault, if one is."""

    @classmethod
    def of(cls, error: GradwireError) -> "Problem":
        status = _STATUSES.get(type(error), 500)
        return cls(
            status=status, title=HTTPStatus(status).phrase, detail=error.detail, code=error.code, node=error.node
        )

    def error(self) -> GradwireError:
        kinds = (kind for kind, status in _STATUSES.items() if status == self.status)
        kind = NonFiniteError if self.code == NonFiniteError.code else next(kinds, GradwireError)
        return kind(self.detail, code=self.code, node=self.node)


INTERNAL = Problem.of(GradwireError("this is a fault in the server; its log has more", code="internal"))
