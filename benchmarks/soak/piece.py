"""What a piece of a round's work is given."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from random import Random

from benchmarks.soak.tally import Tally
from libdsec import CommandResult, DSecClient, DSecContainerRunArgs, Sandbox
from libdsec.transport.asynchronous import AsyncConnection

# Of all that should have ended when its round has.
PASSING = "soak"
MEMORY_MB = 256


@dataclass(frozen=True, kw_only=True)
class Piece:
    # No other piece has it, and with the run's seed it decides all that `random` gives.
    name: str
    random: Random
    client: DSecClient
    # For what the client has no method for.
    controller: AsyncConnection
    tally: Tally
    # Empty, and removed after the piece.
    folder: Path

    def word(self) -> str:
        return self.random.randbytes(8).hex()

    def ran(
        self, sandbox: Sandbox, result: CommandResult, stdout: str = "", exit_code: int = 0
    ) -> None:
        found = result.exit_code, result.stdout, result.stderr
        self.tally.check("commands", f"in sandbox {sandbox.id}", (exit_code, stdout, ""), found)

    async def expect(self, sandbox: Sandbox, script: str, stdout: str = "") -> None:
        self.ran(sandbox, await sandbox.run_shell(script), stdout)


def sandbox_args(
    image: str = "host", name: str = PASSING, idle_pause_s: float | None = None
) -> DSecContainerRunArgs:
    # The idle timeout ends it even if the benchmark is killed.
    return DSecContainerRunArgs(
        container_image=image,
        name=name,
        memory_limit_mb=MEMORY_MB,
        workdir="/root",
        ttl_running_pause=idle_pause_s,
        ttl_running_stop=3600,
    )


def sha256sum(data: bytes) -> str:
    """What that program prints for this input."""
    return f"{hashlib.sha256(data).hexdigest()}  -\n"
