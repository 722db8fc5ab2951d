"""The file in a sandbox's folder from which a later daemon carries on.

It is written once the sandbox is ready and before its script starts. So a folder without one is
an attempt that never ran, and may be started again under the same number.
"""

import msgspec

from dsec.dsecslurmd.identity import replace_file
from dsec.link import DefineJob, Start

FORMAT = 1


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    # The script and the row are left empty, since they are in the sandbox by now.
    job: DefineJob
    start: Start
    argv: list[str]
    handle: bytes


def save_record(folder: str, record: Record) -> None:
    replace_file(f"{folder}/record", msgspec.msgpack.encode(record))


def load_record(folder: str) -> Record | None:
    try:
        with open(f"{folder}/record", "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=Record)
    except (FileNotFoundError, msgspec.DecodeError):
        # One that is cut short is from before a reboot, which the incarnation tells anyway.
        return None
