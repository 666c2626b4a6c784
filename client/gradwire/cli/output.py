"""How commands print their results and errors, and the statuses with which they exit."""

import functools
import sys
import warnings
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NoReturn

import click

from gradwire._transport import TransportError
from gradwire_engine.core.errors import BusyError, GradwireError
from gradwire_server.protocol.codecs import encode_json
from gradwire_server.protocol.problems import AccessError, StorageError


class ExitStatus(IntEnum):
    NOT_CONVERGED = 1
    BAD_INPUT = 2
    SERVER_UNAVAILABLE = 3
    INTERRUPTED = 130


def print_result(result: object, text: str, as_json: bool) -> None:
    """Print `result` as JSON if the user asked for that, and otherwise `text`, unless it is empty."""
    if as_json:
        click.echo(encode_json(result))
    elif text:
        click.echo(text)


def report_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command, so that each warning, and any error that the user can fix, is one line and no traceback."""

    @functools.wraps(command)
    def wrapper(**options: Any) -> None:
        warnings.showwarning = lambda message, *_, **__: click.echo(f"gradwire: warning: {message}", err=True)
        as_json = options.get("as_json", False)
        try:
            command(**options)
        except GradwireError as error:
            detail = error.detail
            if error.code == "no_key":
                detail = "this server needs a key; set the variable GRADWIRE_API_KEY"
            _fail(_exit_status(error), error.code, detail, as_json)
        except OSError as error:
            if error.filename is None:
                raise
            _fail(ExitStatus.BAD_INPUT, "file", f"{error.filename}: {error.strerror}", as_json)
        except KeyboardInterrupt:  # Click would exit with 1, which a script would take for a result.
            _fail(ExitStatus.INTERRUPTED, "interrupted", "interrupted", as_json)

    return wrapper


def _exit_status(error: GradwireError) -> ExitStatus:
    # A StorageError is a BusyError, but waiting does not cure it: it means a folder or database that cannot be used.
    if isinstance(error, TransportError | AccessError | BusyError) and not isinstance(error, StorageError):
        return ExitStatus.SERVER_UNAVAILABLE
    return ExitStatus.BAD_INPUT


def _fail(status: ExitStatus, code: str, detail: str, as_json: bool) -> NoReturn:
    click.echo(f"gradwire: {detail}", err=True)
    print_result({"error": {"code": code, "detail": detail}}, "", as_json)
    sys.exit(status)
