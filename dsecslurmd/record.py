"""The file in a sandbox's folder from which a later daemon carries on.

It is written once the sandbox is ready and before anything runs in it. So a folder without one is
an attempt that never ran, and may be started again under the same number.
"""

import msgspec

from dsec.dsecslurmd.logins import Login
from dsec.files import replace_file, write_file
from dsec.link import DefineJob, Outcome, Start

FORMAT = 1


class Loan(msgspec.Struct, frozen=True):
    """The worker in which a batch task of FnCall runs."""

    name: str
    # The script is a fork of its interpreter.
    is_warm: bool = False
    # What it had used before.
    cpu_seconds: float = 0


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    # The script and the row are left empty, since they are in the sandbox by now.
    job: DefineJob
    start: Start
    handle: bytes
    gpus: tuple[str, ...] = ()
    loan: Loan | None = None
    # For a batch task.
    argv: tuple[str, ...] = ()
    login: Login | None = None
    # For an interactive one.
    started_at: float | None = None
    # Its end, which has no script and no agent to keep it.
    outcome: Outcome | None = None


def save_record(folder: str, record: Record) -> None:
    """A first one that is cut short reads as none, which is true: nothing has run yet."""
    write = replace_file if record.outcome else write_file
    write(f"{folder}/record", msgspec.msgpack.encode(record))


def load_record(folder: str) -> Record | None:
    try:
        with open(f"{folder}/record", "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=Record)
    except (FileNotFoundError, msgspec.DecodeError):
        # One that ran is cut short only by a reboot, which the incarnation tells anyway.
        return None
