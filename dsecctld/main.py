"""The `dsecctld` program."""

import asyncio
import gc
import logging
from collections.abc import Coroutine, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click

from dsec import __version__, pidfile
from dsec.config import Config, load_config
from dsec.daemon import log_to, run_daemon
from dsec.dsecctld.burst.steering import restore_bursts, run_bursts
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.dashboard.server import run_dashboard
from dsec.dsecctld.db.database import Database
from dsec.dsecctld.db.opening import open_database
from dsec.dsecctld.enrolment import controller_tls
from dsec.dsecctld.identity import load_tokens
from dsec.dsecctld.images.building import run_builds
from dsec.dsecctld.images.gc import adopt_store, clear_up_after_sweeps
from dsec.dsecctld.images.snapshots import answer_sandboxes
from dsec.dsecctld.images.waiting import resume
from dsec.dsecctld.projects.scheduling import tell_scheduler
from dsec.dsecctld.projects.stored import load_projects
from dsec.dsecctld.recovery import recover
from dsec.dsecctld.routes import build_app
from dsec.dsecctld.standby import Standby
from dsec.dsecctld.timers.running import run_timers
from dsec.dsecctld.usage import keep_usage
from dsec.dsecctld.watchdog import watch_nodes
from dsec.dsecctld.worker_tasks import end_with_their_workers, identify_worker
from dsec.home import Home, own_home
from dsec.serving import serving

_RECONNECT_S = 0.2
# Above what a busy commit holds for a moment, so that the collector seldom walks through that.
_OBJECTS_PER_COLLECTION = 50_000

log = logging.getLogger(__name__)


@click.command()
@click.option(
    "--home",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="The cluster's folder. By default DSEC_HOME, else the user's own.",
)
@click.version_option(__version__)
def main(home: Path | None) -> None:
    """Run a cluster's controller in the foreground. `dsec up` starts one in the background.

    Example: dsecctld --home /var/lib/dsec
    """
    run_daemon("dsecctld", lambda: _run(Home(home) if home else own_home()))


async def _run(home: Home) -> None:
    home.create()
    pidfile.claim(home.pid_file)
    log_to(home.logs / "dsecctld.log")
    for talkative in ("alembic.runtime.plugins", "apscheduler"):
        logging.getLogger(talkative).setLevel(logging.WARNING)
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    await serve(home)


async def serve(home: Home) -> None:
    """Be the controller of this home, or stand by to be it, until cancelled."""
    config, last_reason = load_config(home.config), ""
    async with aclosing(Standby(home)) as standby:
        while True:
            database = open_database(home, config.database, patient=bool(last_reason))
            with closing(database):
                reason = await _until_lost(database, _lead(home, config, database, standby))
            if reason != last_reason or database.has_led:
                log.warning("lost the database %s: %s", database.location, reason)
            last_reason = reason
            await standby.answer("the controller waits for its database")
            await asyncio.sleep(_RECONNECT_S)
            if database.has_led:  # That epoch's queue is garbage now.
                gc.unfreeze()
                gc.collect()


async def _until_lost(database: Database, work: Coroutine[Any, Any, None]) -> str:
    leading = asyncio.create_task(work)
    try:
        either: list[asyncio.Future[Any]] = [leading, database.lost]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if leading.done() and not leading.cancelled():
            leading.result()
        return await asyncio.shield(database.lost)
    finally:
        leading.cancel()
        await asyncio.wait([leading])


async def _lead(home: Home, config: Config, database: Database, standby: Standby) -> None:
    await database.take_over(partial(standby.answer, "this controller stands by for another"))
    tokens = await database.write(lambda connection: load_tokens(connection, home.token))
    with _sparing_the_collector():
        ctl = await database.read(lambda connection: recover(connection, database, home, config))
    ctl.tokens = tokens
    tokens.identify_worker = partial(identify_worker, ctl)
    ctl.projects = await database.read(load_projects)
    tell_scheduler(ctl)
    await adopt_store(ctl)
    await resume(ctl)
    await restore_bursts(ctl)
    await standby.aclose()
    await _listen(ctl)


@contextmanager
def _sparing_the_collector() -> Iterator[None]:
    """What is loaded meanwhile lasts long, so looking for garbage in it would only cost time."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


async def _listen(ctl: Controller) -> None:
    """Stopping is no different from a crash: nobody has heard of what is not committed."""
    listen, tls = ctl.config.controller.listen, controller_tls(ctl)
    async with (
        serving(build_app(ctl), ctl.home.socket, listen, tls) as tcp_url,
        asyncio.TaskGroup() as group,
    ):
        log.info(
            "dsecctld %s serves %s in epoch %d, with %d unfinished tasks",
            __version__,
            " and ".join(filter(None, (ctl.home.url, tcp_url))),
            ctl.epoch,
            ctl.cluster.unfinished,
        )
        ctl.tcp_url = tcp_url
        group.create_task(ctl.journal.run())
        group.create_task(keep_usage(ctl))
        group.create_task(watch_nodes(ctl))
        group.create_task(run_builds(ctl))
        group.create_task(answer_sandboxes(ctl))
        group.create_task(end_with_their_workers(ctl))
        group.create_task(run_timers(ctl))
        group.create_task(run_dashboard(ctl))
        group.create_task(run_bursts(ctl))
        group.create_task(clear_up_after_sweeps(ctl))


if __name__ == "__main__":
    main()
