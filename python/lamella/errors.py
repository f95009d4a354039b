"""An exception for each of the API's error codes, and those that the client raises itself."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lamella.results import CommandResult


class LamellaError(Exception):
    """The message is one line: the cause, then "; " and the next step."""

    code = ""


class InvalidError(LamellaError, ValueError):
    """The request can never work as written."""

    code = "invalid"


class NotFoundError(LamellaError):
    """It names something that does not exist."""

    code = "not_found"


class ExistsError(LamellaError):
    """The name or the path is taken."""

    code = "exists"


class BusyError(LamellaError):
    """It would work once something else lets go."""

    code = "busy"


class UnsupportedError(LamellaError):
    """This host or this build cannot do it."""

    code = "unsupported"


class DamagedError(LamellaError):
    """Stored data failed a check."""

    code = "damaged"


class CancelledError(LamellaError):
    """The job was cancelled, or the daemon was stopped under the call."""

    code = "cancelled"


class FailedError(LamellaError):
    """The operating system or another program said no."""

    code = "failed"


class UnreachableError(LamellaError, ConnectionError):
    """No daemon took the request, so it had no effect."""

    code = "unreachable"


class NoAnswerError(LamellaError, ConnectionError):
    """The daemon ended before it answered. The request may have taken effect."""

    code = "no_answer"


class TimedOutError(LamellaError, TimeoutError):
    """The client stopped waiting."""

    code = "timed_out"


class CommandError(LamellaError):
    """A command that was run with `check=True` did not exit with 0."""

    code = "command"

    def __init__(self, result: CommandResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        result = self.result
        what = "ran out of time" if result.timed_out else f"exited with {result.status}"
        said = result.stderr.strip().rpartition("\n")[2][-200:]
        return f"the command {what}" + (f": {said!r}" if said else "")


_BY_CODE = {kind.code: kind for kind in LamellaError.__subclasses__() if kind is not CommandError}


def error_for(code: str, message: str) -> LamellaError:
    """A code of a later daemon gives the base class."""
    error = _BY_CODE.get(code, LamellaError)(message)
    error.code = code
    return error
