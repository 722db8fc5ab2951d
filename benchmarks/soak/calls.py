"""FnCalls, to pools that grow and then shrink to nothing in each round."""

import asyncio

from benchmarks.soak.piece import MEMORY_MB, Piece
from libdsec import DSecFnCallArgs

_CALLS = 60
# What a call finds in its folder shows that the one before left nothing.
_CODE = {
    "python": "import os, sys; n = int(input()); print(n * n, *os.listdir()); os.mkdir('x')\n"
    "sys.exit(n % 3)",
    "shell": "read n; echo $((n * n)) *; : >x; exit $((n % 3))",
}
_FILES = {"python": "main.py", "shell": "main.sh"}


async def calls(piece: Piece) -> None:
    async def call(language: str, number: int) -> None:
        args = DSecFnCallArgs(
            code=_CODE[language],
            language=language,
            stdin=f"{number}\n",
            timeout=None,
            memory_limit_mb=MEMORY_MB,
            ttl_running_stop=4,
        )
        result = await piece.client.call(args)
        expected = number % 3, f"{number * number} {_FILES[language]}\n", ""
        found = result.exit_code, result.stdout, result.stderr
        piece.tally.check("calls", f"{piece.name}: {language} for {number}", expected, found)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(_CALLS):
            tasks.create_task(call(piece.random.choice([*_CODE]), piece.random.randrange(10**6)))
