"""`dsecslurmd`: runs one node, in the foreground."""

import asyncio
import gc
import logging
import os
import socket
from collections import Counter
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import click
import msgspec

import dsec
from dsec import link, pidfile
from dsec.backends.agent.channel import AgentLost
from dsec.backends.choice import open_backends
from dsec.backends.gpus import Hardware, find_hardware
from dsec.backends.interface import Backend
from dsec.briefing import last_config
from dsec.config import Config, NodeConfig, NodeTraits, StoreConfig
from dsec.daemon import log_to, run_daemon
from dsec.dsecslurmd import probe
from dsec.dsecslurmd.admission import Demand
from dsec.dsecslurmd.desk.ledger import Ledger
from dsec.dsecslurmd.desk.server import Desk
from dsec.dsecslurmd.faults import watch_faults
from dsec.dsecslurmd.identity import load_identity
from dsec.dsecslurmd.monitoring import add_monitoring
from dsec.dsecslurmd.node import Node
from dsec.dsecslurmd.orphaning import give_up_when_orphaned
from dsec.dsecslurmd.pressure import Pressure
from dsec.dsecslurmd.reach import Reach
from dsec.dsecslurmd.record import load_record
from dsec.dsecslurmd.uplink import Uplink
from dsec.errors import InvalidRequest, Unsupported
from dsec.home import UNIX_SCHEME, Home, NodeHome, own_home
from dsec.host_credentials import load_credentials
from dsec.machine import offered_memory_bytes, usable_cpu_millis
from dsec.store.opening import open_store
from dsec.units import parse_size

log = logging.getLogger(__name__)


@click.command("dsecslurmd")
@click.option("--home", "home_path", metavar="DIR", help="The cluster's folder [$DSEC_HOME].")
@click.option("--name", default=socket.gethostname, help="The node's name [the host's].")
@click.option("--join", "joined", metavar="FILE", help="Be the node of this `dsec enrol` file.")
@click.option("--listen", default="", metavar="HOST:PORT", help="In place of [node] listen.")
@click.option("--advertise", default="", metavar="HOST[:PORT]", help="Where clients find that.")
@click.option("--cpus", type=click.FloatRange(min=0.01), help="CPUs to offer [all].")
@click.option("--mem", metavar="SIZE", help="Memory to offer [90% of the machine's].")
@click.option("--no-gpus", is_flag=True, help="Take only the GPUs that its [nodes] section names.")
@click.option(
    "--give-up-after",
    "orphan_s",
    type=click.FloatRange(min=0, min_open=True),
    metavar="SECONDS",
    help="Exit after so long with no controller [never].",
)
@click.option("--probe", "probing", is_flag=True, help="Print what this host can do, as JSON.")
@click.option("--wipe", is_flag=True, help="Kill and remove the node's sandboxes, then exit.")
@click.version_option(dsec.__version__)
def main(
    *,
    home_path: str | None,
    name: str,
    joined: str | None,
    listen: str,
    advertise: str,
    cpus: float | None,
    mem: str | None,
    no_gpus: bool,
    orphan_s: float | None,
    probing: bool,
    wipe: bool,
) -> None:
    """Run a node. SIGTERM stops the daemon, and leaves its sandboxes for the next one.

    Example: dsecslurmd --home /var/lib/dsec --name node1 --cpus 8
    """
    home = Home(home_path) if home_path else own_home()

    async def run() -> None:
        if probing:
            found = await probe.findings(home, last_config(home))
            click.echo(msgspec.json.encode(found))
            return
        credentials = load_credentials(Path(joined), "node") if joined else None
        reach = Reach(credentials, listen, advertise)
        node_home = _claim(home, credentials.name if credentials else name)
        await (
            _wipe(home, node_home)
            if wipe
            else _serve(home, node_home, reach, _capacity(cpus, mem), no_gpus, orphan_s=orphan_s)
        )

    run_daemon("dsecslurmd", run)


def _claim(home: Home, name: str) -> NodeHome:
    if not name.replace("-", "").replace("_", "").replace(".", "").isalnum():
        raise InvalidRequest(f"{name!r} is not a node name; use letters, digits, '-', '_' and '.'")
    home.create()
    node_home = home.node(name)
    node_home.create()
    pidfile.claim(node_home.pid_file)
    log_to(home.logs / f"{name}.log")
    return node_home


def _capacity(cpus: float | None, mem: str | None) -> Demand:
    return Demand(
        round(cpus * 1000) if cpus else usable_cpu_millis(),
        parse_size(mem) if mem else offered_memory_bytes(),
    )


async def _serve(
    home: Home,
    node_home: NodeHome,
    reach: Reach,
    capacity: Demand,
    no_gpus: bool,
    *,
    orphan_s: float | None,
) -> None:
    settings = await reach.settings(home, node_home)
    traits = settings.traits_of(node_home.path.name)
    hardware = find_hardware(
        settings.gpus, traits.gpus or (() if no_gpus else settings.gpus.devices)
    )
    config, store = settings.node, open_store(home, settings.store)
    identity = load_identity(node_home.identity)
    async with AsyncExitStack() as stack:
        backends = open_backends(home.path, node_home, settings, store, serves_store=True)
        backend = await stack.enter_async_context(backends)
        try:
            await backend.probe()
        except Unsupported as error:
            raise Unsupported(f"no sandbox can start: {error}. {probe.fix(error)}") from None
        ledger = stack.enter_context(closing(Ledger(node_home.path, identity.incarnation)))
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        node = Node(
            node_home,
            settings,
            capacity,
            Pressure(backend.pool, capacity),
            backend=backend,
            hardware=hardware,
            store=store,
            ledger=ledger,
            tasks=tasks,
        )
        await node.recover()
        tasks.create_task(node.health.watch())
        if orphan_s:
            tasks.create_task(give_up_when_orphaned(node, orphan_s))
        tasks.create_task(node.watch_pressure())
        tasks.create_task(node.store_watch.watch(lambda: bool(node.attempts)))
        tasks.create_task(watch_faults(backend, node.attempts))
        tasks.create_task(node.watchdog.run())
        app = Desk(node.attempts, identity).app()
        add_monitoring(app, node, settings.monitoring)
        tcp_url = await stack.enter_async_context(reach.serving(app, node_home, settings))
        hello = link.Hello(
            version=link.VERSION,
            release=dsec.__version__,
            name=node.name,
            pid=os.getpid(),
            cluster_id=identity.cluster_id,
            incarnation=identity.incarnation,
            offer=_offer(capacity, config, traits, backend, hardware),
            unix_url=f"{UNIX_SCHEME}{node_home.socket}",
            tcp_url=tcp_url,
        )
        # Else each full collection walks through every module again.
        gc.freeze()
        await Uplink(node, identity, node_home.identity, reach.dial(home, node_home), hello).run()


def _offer(
    capacity: Demand, config: NodeConfig, traits: NodeTraits, backend: Backend, hardware: Hardware
) -> link.Offer:
    return link.Offer(
        cpu_millis=capacity.cpu_millis,
        memory_bytes=capacity.memory_bytes,
        backends=backend.kinds,
        features=tuple(dict.fromkeys((*backend.features, *traits.features))),
        gres=traits.gres | Counter(gpu.gres for gpu in hardware.gpus),
        lacks=tuple(backend.lacks),
        latency_classes=backend.latency_classes,
        only_uid=os.geteuid() or None,
        has_host_files=config.host_files,
        cpu_overcommit=config.cpu_overcommit,
        memory_overcommit=config.memory_overcommit,
    )


async def _wipe(home: Home, node_home: NodeHome) -> None:
    # First, so that the controller takes the attempts for lost, and not for never started.
    node_home.identity.unlink(missing_ok=True)
    # No setting bears on removal, and a mistake in them must not stop it.
    store = open_store(home, StoreConfig())
    async with open_backends(home.path, node_home, Config(), store) as backend:
        async with asyncio.TaskGroup() as removals:
            for name in os.listdir(node_home.sandboxes):
                removals.create_task(_destroy(backend, node_home, name))
        await backend.stacker.cache.remove_unpacked()


async def _destroy(backend: Backend, node_home: NodeHome, name: str) -> None:
    if record := load_record(f"{node_home.sandboxes}/{name}"):
        with suppress(AgentLost):
            await (await backend.recover(name, record.handle)).stop()
    await backend.remove(name)


if __name__ == "__main__":
    main()
