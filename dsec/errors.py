"""The errors that cross the wire. Each says what happened, to what, and what to do."""

from typing import ClassVar

from dsec.states import State


class DSecError(Exception):
    """A failure of the platform or of a request. A command that fails is a result instead."""

    code: ClassVar[str] = "internal"
    http_status: ClassVar[int] = 500


class InvalidRequest(DSecError):
    """The input is wrong, or no node could ever meet it. Sending it again won't help."""

    code = "invalid_request"
    http_status = 400


class Unauthenticated(DSecError):
    """The caller gave no credentials, or ones that are unknown or expired."""

    code = "unauthenticated"
    http_status = 401


class PermissionDenied(DSecError):
    """The caller is known, and may not do this."""

    code = "permission_denied"
    http_status = 403


class NotFound(DSecError):
    """There is no such job, task, node or file."""

    code = "not_found"
    http_status = 404


class Conflict(DSecError):
    """The thing is not in a state that allows this."""

    code = "conflict"
    http_status = 409


class LimitExceeded(DSecError):
    """The request is past a stated limit."""

    code = "limit_exceeded"
    http_status = 413


class Unsupported(DSecError):
    """This host lacks what the request needs, such as a kind of isolation."""

    code = "unsupported"
    http_status = 422


class Unavailable(DSecError):
    """A daemon can't be reached or can't serve now. The same request may be sent again."""

    code = "unavailable"
    http_status = 503


class Overloaded(DSecError):
    """Too many FnCalls wait, so this one was not run. The client sends it again."""

    code = "overloaded"
    http_status = 429


class StorageFailed(DSecError):
    """The database or the store can't be written, as when its disk is full."""

    code = "storage_failed"
    http_status = 507


class SandboxEnded(DSecError):
    """The sandbox was stopped, timed out, or was lost. It will take no more calls."""

    code = "sandbox_ended"
    http_status = 410

    def __init__(self, message: str, state: State | None = None, reason: str = "") -> None:
        super().__init__(message)
        # The client fills these in from the controller. None if that can't say.
        self.state = state
        self.reason = reason


class Starved(DSecError):
    """A command timed out waiting for busy CPUs or for the store, which says nothing about it."""

    code = "starved"
    http_status = 409


def from_code(code: str, message: str) -> DSecError:
    """Rebuild the error that a daemon raised."""
    kinds = {kind.code: kind for kind in DSecError.__subclasses__()}
    return kinds.get(code, DSecError)(message)
