"""What the daemon asks of the gateway. Each question is safe to ask again."""

from msgspec import Struct

from dsec.allowlist import AllowList
from dsec.config import NetworkConfig


class Question(Struct, frozen=True, tag=True):
    pass


class SetRules(Question, frozen=True):
    """`str`: the sandbox's address. It gets its link the first time."""

    name: str
    # A process in its network namespace, and the inode of that, in case the pid is reused.
    pid: int
    inode: int
    allowed: AllowList
    # The daemon's, which may have been restarted with another.
    config: NetworkConfig


class GetDenials(Question, frozen=True):
    """`Denials`."""

    name: str


class Forget(Question, frozen=True):
    """`bool`: whether the sandbox was known."""

    name: str


AnyQuestion = SetRules | GetDenials | Forget
