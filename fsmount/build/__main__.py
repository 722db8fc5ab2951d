"""The builder as a program, so that a huge or hostile archive can't hold up the node daemon."""

import sys

import msgspec

from dsec.errors import DSecError
from dsec.fsmount.build.builder import build
from dsec.fsmount.build.requests import Failed, Reply, Request


def _send(reply: Reply) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(reply) + b"\n")
    sys.stdout.buffer.flush()


def main() -> int:
    try:
        _send(build(msgspec.json.decode(sys.stdin.buffer.read(), type=Request), _send))
    except DSecError as error:
        message = str(error).encode(errors="replace").decode()
        _send(Failed(code=error.code, message=message, lasting=error.http_status < 500))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
