"""What a later daemon needs to know of a machine, beside its cell. It is a file in its folder."""

import msgspec
from msgspec.structs import replace

from dsec.backends.container.file_rules import Covers
from dsec.backends.vm.shape import Shape
from dsec.files import replace_file
from dsec.fsmount.on_demand import Reader


class Inside(msgspec.Struct, frozen=True, kw_only=True):
    """What a microVM has mounted. A snapshot keeps this too."""

    # The stack's layers as they lie under its changes, and where /etc leads.
    fitted: tuple[str, ...] = ()
    etc: str = "/etc"
    covers: Covers = Covers()


class State(msgspec.Struct, frozen=True, kw_only=True):
    shape: Shape
    reader: Reader
    inside: Inside = Inside()
    # Its CPUs are stopped. If its monitor can save it, it is in files, and the monitor has ended.
    is_asleep: bool = False
    # As the agent's `Resting`, which can't be asked of one that sleeps. The clock is monotonic.
    rest_note: int = 0
    rested_s: float = 0
    resting_since: float = 0
    # Its file rules were being changed, and may be neither the old ones nor the new.
    is_torn: bool = False
    oom_kills: int = 0
    # What its start took, or its parent had, which is not the task's.
    first_oom_kills: int = 0
    first_cpu_seconds: float = 0
    first_disk_bytes: int = 0


class Notes:
    def __init__(self, folder: str, state: State) -> None:
        self._path = f"{folder}/machine"
        self.state = state

    @classmethod
    def load(cls, folder: str) -> "Notes | None":
        """None for a container."""
        try:
            with open(f"{folder}/machine", "rb") as file:
                return cls(folder, msgspec.msgpack.decode(file.read(), type=State))
        except FileNotFoundError:
            return None

    def save(self, **changes: object) -> None:
        state = replace(self.state, **changes)
        replace_file(self._path, msgspec.msgpack.encode(state))
        self.state = state
