"""What a client is told when a call fails."""

import errno
import os

from dsec import calls
from dsec.backends.agent.channel import AgentLost
from dsec.dsecslurmd.verdict import PLATFORM_ERRNOS
from dsec.errors import DSecError, InvalidRequest, NotFound, SandboxEnded

# What the agent means by these, in the answer to a file call.
_WORDING = {errno.ENXIO: "Not a regular file"}


def as_failure(error: DSecError | OSError) -> calls.Failure:
    if isinstance(error, AgentLost):
        return calls.Failure(code=SandboxEnded.code, message=f"the sandbox has ended: {error}")
    if isinstance(error, DSecError):
        return calls.Failure(code=error.code, message=str(error))
    number = error.errno or errno.EIO
    kind = NotFound if number == errno.ENOENT else InvalidRequest
    cause = _WORDING.get(number) or error.strerror or os.strerror(number)
    message = f"{error.filename}: {cause}" if error.filename else cause
    message = message.encode(errors="replace").decode()
    if number in PLATFORM_ERRNOS:
        return calls.Failure(code=DSecError.code, message=message)
    return calls.Failure(code=kind.code, message=message, errno=number)
