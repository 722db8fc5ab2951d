"""What network rules cost: at a creation, and for each byte."""

import asyncio
import os
import socket
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from ipaddress import ip_address
from pathlib import Path

import click

from benchmarks.harness import netlab, sandboxes
from benchmarks.harness.cluster import Cluster, private_cluster
from benchmarks.harness.packages import install_packages, need_programs
from benchmarks.harness.report import Report, ratios
from benchmarks.harness.timing import STEP_TIMEOUT_S, Stopwatch
from dsec import pidfile
from dsec.qos.network.addresses import slot_at
from dsec.qos.network.compiler import obstacle
from dsec.units import MIB
from libdsec import DSecClient, Sandbox

PORT = 5001
RULE = f"{netlab.SERVER}:{PORT}/tcp"
PLAIN, UNFILTERED = "no rules", "unfiltered"
CREATIONS = {PLAIN: [], "an address": [RULE], "a service": ["pypi"]}
SENT_MIB = 512
_SINK = """import socket, sys
server, buffer = socket.socket(fileno=int(sys.argv[1])), bytearray(1 << 20)
while True:
    with server.accept()[0] as client:
        while client.recv_into(buffer): pass
"""
_SOURCE = f"""import socket, time
with socket.create_connection(("{netlab.SERVER}", {PORT})) as server:
    data, start = bytes({MIB}), time.perf_counter()
    for _ in range({SENT_MIB}): server.sendall(data)
    server.shutdown(socket.SHUT_WR)
    server.recv(1)
print(time.perf_counter() - start)
"""


async def creation_ms(client: DSecClient, cluster: Cluster, rules: list[str]) -> float:
    with Stopwatch() as watch:
        sandbox = await client.run_container(replace(sandboxes.ARGS, network_rules=rules))
    await sandbox.stop()
    await asyncio.to_thread(cluster.wait_for_no_sandbox)
    return 1000 * watch.seconds


async def measure_creation(
    report: Report, client: DSecClient, cluster: Cluster, count: int, rounds: int
) -> None:
    with Stopwatch() as first:
        await creation_ms(client, cluster, [RULE, "pypi"])
    medians = defaultdict(list)
    for _ in range(rounds):
        samples = defaultdict(list)
        for name, rules in [*CREATIONS.items()] * count:
            samples[name].append(await creation_ms(client, cluster, rules))
        for name, each in samples.items():
            medians[name].append(statistics.median(each))
    for name, each in medians.items():
        report.add(f"Creation with {name}", "ms", each)
    for name in list(medians)[1:]:
        slowdowns = ratios(medians[name], medians[PLAIN])
        report.add(f"With {name}, over {PLAIN}", "times", slowdowns, at_most=2)
    report.add("A node's first, which compiles the filter", "s", [first.seconds])


def take_filter_off(cluster: Cluster, address: str) -> None:
    link = f"sandbox{slot_at(address)}"
    gateway = pidfile.holder(cluster.home.node("node1").gateway_pid_file)
    (path,) = (fd for fd in Path(f"/proc/{gateway}/fd").iterdir() if "net:" in os.readlink(fd))
    with path.open("rb") as namespace:
        host = netlab.Host(namespace.fileno())
        host.run(f"nft insert rule inet dsec prerouting iif {link} accept")
        host.run(f"tc qdisc del dev {link} clsact")


async def mib_per_s(sandbox: Sandbox) -> float:
    result = await sandbox.exec(["python3", "-c", _SOURCE], timeout=STEP_TIMEOUT_S)
    if result.exit_code:
        raise click.ClickException(f"sandbox {sandbox.id} could not send: {result.stderr}")
    return SENT_MIB / float(result.stdout)


async def measure_throughput(
    report: Report, client: DSecClient, cluster: Cluster, rounds: int
) -> None:
    # On the same port, so that they are in the way of each lookup.
    others = [f"{ip_address('198.51.96.0') + 4 * n}:{PORT}/tcp" for n in range(999)]
    senders = {}
    for name, rules in {
        UNFILTERED: [RULE],
        "1 rule": [RULE],
        "1,000 rules": [RULE, *others],
    }.items():
        args = replace(sandboxes.ARGS, network_rules=rules, cpu_cores_limit=4)
        senders[name] = await client.run_container(args)
    take_filter_off(cluster, await senders[UNFILTERED].address() or "")
    speeds, names = defaultdict(list), list(senders)
    for number in range(rounds):
        for name in names[number % 3 :] + names[: number % 3]:
            speeds[name].append(await mib_per_s(senders[name]))
    for name in names:
        report.add(f"TCP, {name}", "MiB/s", speeds[name])
    for name in names[1:]:
        shares = ratios(speeds[name], speeds[UNFILTERED])
        report.add(f"With {name}, over {UNFILTERED}", "times", shares, at_least=0.95)
    await sandboxes.stop_all(client, cluster)


async def measure_crowd(report: Report, client: DSecClient, cluster: Cluster, count: int) -> None:
    """Each must reach the server, and be refused on the next port."""
    script = f": >/dev/tcp/{netlab.SERVER}/{PORT} && ! : >/dev/tcp/{netlab.SERVER}/{PORT + 1}"
    args = replace(sandboxes.ARGS, network_rules=[RULE, "pypi"])
    with Stopwatch() as watch:
        crowd = [sandbox async for sandbox in client.run_containers(args, count)]
    for sandbox in crowd:
        await sandboxes.expect(sandbox, script)
    report.add(f"A burst of {count:,} with rules, all kept", "sandboxes/s", [count / watch.seconds])
    await sandboxes.stop_all(client, cluster)


@contextmanager
def sink(server: socket.socket) -> Iterator[None]:
    server.listen()
    command = [sys.executable, "-c", _SINK, str(server.fileno())]
    with server, subprocess.Popen(command, pass_fds=[server.fileno()]) as process:
        try:
            yield
        finally:
            process.kill()


@click.command()
@click.option("--count", default=40, help="Creations of each kind in a round.")
@click.option("--rounds", default=5, help="Of creations; there are nine times as many transfers.")
@click.option("--crowd", default=3200, help="Sandboxes with rules that run at once.")
def benchmark(count: int, rounds: int, crowd: int) -> Report:
    """What network rules cost a creation and a transfer. It needs root."""
    if os.geteuid():
        raise click.ClickException("rules for addresses need root")
    need_programs({"ip": "iproute2", "nft": "nftables"})
    if obstacle():
        install_packages(["python3-bpfcc"])
    report = Report()

    async def measure(cluster: Cluster) -> None:
        async with sandboxes.bounded_client(cluster, 3 * STEP_TIMEOUT_S) as client:
            await measure_creation(report, client, cluster, count, rounds)
            await measure_throughput(report, client, cluster, 9 * rounds)
            await measure_crowd(report, client, cluster, crowd)

    with (
        netlab.lab() as (node, world),
        sink(world.bound(netlab.SERVER, PORT)),
        node.entered(),
        private_cluster(sandboxes.ROOMY_CONFIG) as cluster,
    ):
        asyncio.run(measure(cluster))
    report.notes.append(
        f"A transfer is {SENT_MIB} MiB to a server in another network namespace, through both NATs."
        " Unfiltered is the same link with the eBPF programs taken off."
    )
    return report
