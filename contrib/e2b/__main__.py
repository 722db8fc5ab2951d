"""The program."""

import asyncio
import hashlib
import os
from contextlib import closing
from pathlib import Path

import click

from dsec.commands.entry import command
from dsec.contrib.e2b.app import build_app
from dsec.contrib.e2b.guests import Gateway
from dsec.contrib.e2b.leases import Leases
from dsec.contrib.gateway import listen_option, serve
from dsec.daemon import run_daemon
from dsec.network_rules import read_rules
from libdsec import DSecClient


@command("python -m dsec.contrib.e2b")
@listen_option("127.0.0.1:3000")
@click.option("--base-image", default="host", show_default=True, help="The template `base`.")
@click.option(
    "--network",
    default="*",
    show_default=True,
    metavar="RULES",
    help="What a sandbox with internet access may reach, or none.",
)
@click.option(
    "--state",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file that keeps timeouts and metadata. By default in ~/.local/state/dsec-e2b.",
)
def main(listen: str, base_image: str, network: str, state: Path | None) -> None:
    """Serve E2B's protocol on the cluster that the commands would use.

    Example: python -m dsec.contrib.e2b --base-image python:3.12 --network pypi
    """
    rules = {} if network == "none" else read_rules(network)

    async def run() -> None:
        with closing(Leases(state or _default_state())) as leases:
            async with asyncio.TaskGroup() as tasks:
                gateway = Gateway(leases, tasks, base_image, rules)
                try:
                    await serve(build_app(gateway), listen)
                finally:
                    await gateway.clients.close()

    run_daemon("e2b", run)


def _default_state() -> Path:
    folder = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    cluster = hashlib.sha256(os.fsencode(DSecClient().url)).hexdigest()[:16]
    return folder / "dsec-e2b" / f"{cluster}.db"


if __name__ == "__main__":
    main()
