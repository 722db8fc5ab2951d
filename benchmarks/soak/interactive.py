"""Sandboxes that live for one round, and residents that live for the whole run."""

import asyncio

from benchmarks.soak.piece import Piece, sandbox_args, sha256sum
from dsec.states import State
from dsec.units import KIB
from libdsec import Sandbox, Shell

RESIDENT = "resident"
_GROUP, _COMMANDS = 3, 5
# Past 64K, a node keeps a command's answer in a file of its own.
_LARGE_BYTES = 200 * KIB


async def episodes(piece: Piece) -> None:
    """A few sandboxes, asked for together and then used as a trainer would."""
    sandboxes = [each async for each in piece.client.run_containers(sandbox_args(), _GROUP)]
    places = ((sandbox.index, None) for sandbox in sandboxes)
    piece.tally.match("sandboxes", f"{piece.name}: sandbox", dict.fromkeys(range(_GROUP)), places)
    async with asyncio.TaskGroup() as tasks:
        for sandbox in sorted(sandboxes, key=lambda sandbox: sandbox.index):
            words = [piece.word() for _ in range(2 * _COMMANDS)]
            data = piece.random.randbytes(piece.random.choice([10, _LARGE_BYTES]))
            tasks.create_task(_episode(piece, sandbox, words, data))


async def _episode(piece: Piece, sandbox: Sandbox, words: list[str], data: bytes) -> None:
    tally, what = piece.tally, f"sandbox {sandbox.id}"
    await sandbox.write_file("data", data)
    await piece.expect(sandbox, "sha256sum <data", sha256sum(data))
    copy = await sandbox.exec(["tee", "copy"], stdin=data)
    found = copy.stdout_bytes, await sandbox.read_file("copy")
    tally.check("files", f"{what}: copies", (data, data), found)

    for code, word in enumerate(words[:_COMMANDS]):
        result = await sandbox.run_shell(f"echo {word} | tee -a ran; exit {code}")
        piece.ran(sandbox, result, f"{word}\n", code)
    process = await sandbox.start(["cat"])
    async with await sandbox.open_shell() as shell:
        for count, word in enumerate(words[_COMMANDS:], 1):
            result = await shell.run(f"echo {word} >>ran; echo $((count += 1))")
            piece.ran(sandbox, result, f"{count}\n")
            if count == 2:
                await sandbox.pause()
                tally.check("pauses", what, State.PAUSED, await sandbox.state())
    await process.write(words[0])
    await process.close_stdin()
    piece.ran(sandbox, await process.wait(), words[0])
    ran = await sandbox.read_file("ran")
    tally.once_each("runs", f"{what}: the run of", words, ran.decode())

    await sandbox.start("sleep 3600")  # Left for the stop to kill.
    await sandbox.stop()


class Resident:
    """Its shell counts the visits, so a command that is lost or doubled shows in the next."""

    def __init__(self, sandbox: Sandbox, shell: Shell, is_paused_between: bool) -> None:
        self.sandbox = sandbox
        self._shell = shell
        self._is_paused_between = is_paused_between
        self._count = 0
        self._secret = b""

    async def visit(self, piece: Piece) -> None:
        sandbox = self.sandbox
        if self._count:
            found = await sandbox.read_file("secret")
            piece.tally.check("files", f"resident {sandbox.id}", self._secret, found)
        self._secret = piece.word().encode()
        await sandbox.write_file("secret", self._secret)
        self._count += 1
        # Slow enough that restarts often meet it under way.
        result = await self._shell.run("echo >>visits; sleep 1; echo $((count += 1))")
        piece.ran(sandbox, result, f"{self._count}\n")
        await piece.expect(sandbox, "wc -l <visits", f"{self._count}\n")
        if self._is_paused_between:
            await sandbox.pause()
            piece.tally.check("pauses", sandbox.id, State.PAUSED, await sandbox.state())


async def settle_residents(piece: Piece, image: str) -> list[Resident]:
    """One runs on between visits, one is paused by its user, and one pauses for idleness."""
    residents = []
    for is_paused, idle_pause_s in ((False, 0), (True, 0), (False, 1)):
        sandbox = await piece.client.run_container(sandbox_args(image, RESIDENT, idle_pause_s))
        residents.append(Resident(sandbox, await sandbox.open_shell(), is_paused))
    return residents
