"""What every route is made of."""

from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar

from msgspec import Meta, Struct

from dsec.spec import Record

IDEMPOTENCY_HEADER = "Idempotency-Key"
MAX_KEY_CHARACTERS = 255
# The longest that a daemon holds a request open while it waits for something to happen.
MAX_WAIT_S = 30

Request = TypeVar("Request", bound=Struct)
Reply = TypeVar("Reply")

Id = Annotated[int, Meta(ge=0, lt=2**62)]
Wait = Annotated[float, Meta(ge=0, le=MAX_WAIT_S)]
Stream = Literal["stdout", "stderr"]


class Route(Generic[Request, Reply]):
    """A reply of `bytes` is sent as it is, with `media_type`, not as JSON."""

    def __init__(
        self,
        method: Literal["GET", "POST", "PUT"],
        path: str,
        request: type[Request],
        reply: type[Reply],
        media_type: str = "application/octet-stream",
    ) -> None:
        self.method = method
        self.path = path
        self.request = request
        self.reply = reply
        self.media_type = media_type


class Report(Struct, frozen=True, kw_only=True):
    """The base of replies that users see as JSON, with every field present."""


class Nothing(Record, frozen=True, kw_only=True):
    pass


class ErrorReply(Report, frozen=True, kw_only=True):
    code: str
    message: str


class HealthQuery(Record, frozen=True, kw_only=True):
    """A daemon answers as long as it serves. With `ready`, only if it can take new tasks."""

    ready: bool = False


class Health(Record, frozen=True, kw_only=True):
    version: str
    # Why a controller refuses all else: it stands by, or has lost its database.
    waiting: str = ""


class Ticket(Report, frozen=True, kw_only=True):
    """Where a live sandbox is, and a token that opens it there until `expires_at`."""

    url: str
    token: str
    expires_at: datetime


HEALTH = Route("GET", "/v1/health", HealthQuery, Health)
