"""The `dsecingress` program."""

import asyncio
import logging
from pathlib import Path

import click

from dsec import __version__
from dsec.daemon import run_daemon
from dsec.dsecctld.ingress.relay import relaying
from dsec.host_credentials import load_credentials
from dsec.serving import serving
from dsec.tls import server_context

log = logging.getLogger(__name__)


@click.command("dsecingress")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--listen", default="0.0.0.0:6819", show_default=True, metavar="HOST:PORT")
@click.option(
    "--max-requests",
    type=click.IntRange(1),
    default=8192,
    show_default=True,
    metavar="N",
    help="Past so many at once, callers are told to try again.",
)
@click.version_option(__version__)
def main(file: Path, listen: str, max_requests: int) -> None:
    """Run an ingress in the foreground, from a FILE of `dsec enrol --ingress`.

    Example: dsecingress edge.json --listen 0.0.0.0:6819
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    run_daemon("dsecingress", lambda: _run(file, listen, max_requests))


async def _run(file: Path, listen: str, max_requests: int) -> None:
    credentials = load_credentials(file, "ingress")
    tls = server_context(credentials.pair)
    async with (
        relaying(credentials, max_requests) as app,
        serving(app, None, listen, tls, ends_with_caller=True) as url,
    ):
        log.info("ingress %s serves %s", credentials.name, url)
        await asyncio.Event().wait()


if __name__ == "__main__":
    main()
