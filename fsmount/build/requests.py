"""What the builder is asked, and what it answers.

It reads one `Request` as JSON, to the end of stdin. It writes a `Reply` a line: any number of
`Progress`, and then `Done` or `Failed`. Killing it at any time is safe, and leaves no scratch file.
"""

from msgspec import Struct

from dsec.config import Limits, RegistryConfig, StoreConfig
from dsec.spec import Stack
from dsec.stacks import Credentials, Digest, Work


class Message(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    pass


class Request(Message, frozen=True, kw_only=True):
    work: Work
    credentials: Credentials | None = None
    # The cluster's folder, and one with room for a decompressed layer.
    home: str
    scratch: str
    min_free_disk_bytes: int = 0
    limits: Limits = Limits()
    registry: RegistryConfig = RegistryConfig()
    store: StoreConfig = StoreConfig()


class Progress(Message, frozen=True, kw_only=True):
    """Of the whole import, downloading and converting alike, scaled to the source's size."""

    done_bytes: int
    total_bytes: int


class Done(Message, frozen=True, kw_only=True):
    """As in `link.Built`: a stack from a source, else a file that is kept as an upload."""

    stack: Stack | None = None
    file: Digest | None = None
    warnings: tuple[str, ...] = ()


class Failed(Message, frozen=True, kw_only=True):
    """For `errors.from_code`."""

    code: str
    message: str
    # As in `link.Built`: the work itself is at fault, and not the platform.
    lasting: bool


Reply = Progress | Done | Failed
