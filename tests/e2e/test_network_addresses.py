"""Rules by address. The node and all that it can reach are network namespaces of the tests' own."""

import asyncio
import os
import re
import signal
import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.harness import netlab
from benchmarks.harness.netlab import NODE, NODE6, OTHER_SERVER, SERVER, SERVER6
from dsec import pidfile
from libdsec import DSecClient
from libdsec import DSecContainerRunArgs as Args
from tests.support import servers
from tests.support.accounts import current_account
from tests.support.clusters import private_cluster
from tests.support.sandboxes import eventually, succeeds
from tests.support.waiting import scaled, wait_until

pytestmark = [
    pytest.mark.kernel,
    pytest.mark.skipif(os.geteuid() != 0, reason="eBPF and NAT take CAP_BPF and CAP_NET_ADMIN"),
]

LINK_LOCAL, CONTROLLER_PORT = "169.254.77.7", 6817
CONFIG = f"""
[controller]
listen = "0.0.0.0:{CONTROLLER_PORT}"
[node]
cpu_overcommit = 100000
memory_overcommit = 100000
"""
# Prints what the server says, or the error. A hang would end in "timed out".
ASK = """import socket, sys
host, port, kind, size = sys.argv[1:]
try:
    peer = socket.socket(socket.getaddrinfo(host, 0)[0][0], 1 if kind == "tcp" else 2)
    peer.settimeout(60)
    peer.connect((host, int(port)))
    peer.send(bytes(int(size)))
    print(peer.recv(9999).split()[0].decode(), end="")
except OSError as error:
    print(error.strerror or error, end="")
"""
REFUSED = "Connection refused"
DOCKER = """iptables -P FORWARD DROP; iptables -N DOCKER-USER; iptables -A FORWARD -j DOCKER-USER
    iptables -t nat -A POSTROUTING -s 172.17.0.0/16 -j MASQUERADE"""
REJECTING = f"iptables -A FORWARD -d {OTHER_SERVER} -j REJECT; iptables -A FORWARD -j REJECT"
FIREWALLS = {
    "one that ends in a refusal": REJECTING,
    "the same, with legacy iptables": REJECTING.replace("iptables", "iptables-legacy"),
    "Docker's": f"{DOCKER}; iptables -A DOCKER-USER -d {OTHER_SERVER} -j REJECT",
    "Docker's, with legacy iptables": (
        f"{DOCKER}; iptables -A DOCKER-USER -d {OTHER_SERVER} -j REJECT"
    ).replace("iptables", "iptables-legacy"),
    "a site's": f"""nft add table inet site
        nft 'add chain inet site out {{ type filter hook forward priority 0; policy drop; }}'
        nft add rule inet site out ip daddr {OTHER_SERVER} reject""",
}
STATE = """nft --stateless list ruleset; ip -brief link | cut -d" " -f1
    [ ! -s /proc/net/ip_tables_names ] || iptables-legacy -S
    grep . /proc/sys/net/ipv*/conf/*/*forwarding"""


def answer_datagrams(server):
    with suppress(OSError):
        while True:
            data, sender = server.recvfrom(9999)
            server.sendto(f"{len(data)} ".encode() + data, sender)


@contextmanager
def small_world(firewall=""):
    with ExitStack() as stack:
        node, world = stack.enter_context(netlab.lab())
        world.run(f"ip address add {LINK_LOCAL}/32 dev lan")
        node.run(firewall)
        if not Path("/proc/sys/net/ipv6/conf/lo/force_forwarding").exists():
            node.run("echo 1 >/proc/sys/net/ipv6/conf/all/forwarding")
        for host, port in ((world, 80), (world, 81), (node, 80)):
            stack.enter_context(servers.serving(host.bound("::", port), servers.greet))
        for address in (SERVER, SERVER6):
            server = stack.enter_context(world.bound(address, 80, socket.SOCK_DGRAM))
            threading.Thread(target=answer_datagrams, args=[server], daemon=True).start()
        yield SimpleNamespace(node=node, world=world)


@contextmanager
def cluster_on(host, flags=""):
    with private_cluster(current_account(), CONFIG, within=host.entered) as cluster:
        cluster.up(f"--cpus 4 --mem 8G {flags}")
        yield cluster


@pytest.fixture(scope="module")
def lab():
    with small_world() as lab, cluster_on(lab.node) as lab.cluster:
        yield lab


@pytest.fixture
async def start(lab):
    async with DSecClient(lab.cluster.url) as client:
        yield lambda rules: client.run_container(Args(network_rules=rules, name="addresses"))
        await client.stop(name="addresses")


async def ask(sandbox, host, port, kind="tcp", size=1):
    return (await sandbox.exec(["python3", "-c", ASK, host, str(port), kind, str(size)])).stdout


async def test_a_rule_lets_through_just_its_address_port_and_protocol_until_it_is_taken_away(start):
    sandbox = await start([f"{SERVER}:80/tcp"])
    assert await ask(sandbox, SERVER, 80) == NODE  # The server sees the node: that is the NAT.
    others = [(SERVER, 81, "tcp"), (SERVER, 80, "udp"), (OTHER_SERVER, 80, "tcp")]
    others += [(NODE, CONTROLLER_PORT, "tcp")]
    assert [await ask(sandbox, *other) for other in others] == [REFUSED] * 4
    assert await ask(sandbox, SERVER6, 80) in (
        "Network is unreachable",
        "Cannot assign requested address",
    )
    denials = await sandbox.denials()
    assert denials.targets == {"{}:{}/{}".format(*other): 1 for other in others}
    await sandbox.set_network_rules([f"{SERVER}:80/udp"])
    assert [await ask(sandbox, SERVER, 80, kind) for kind in ("tcp", "udp")] == [REFUSED, "1"]
    await sandbox.stop()
    assert (await sandbox.denials()).targets[f"{SERVER}:80/tcp"] == 1


async def test_ipv6_has_the_same_rules_and_fragments_pass_whole(start):
    sandbox = await start([f"{SERVER}:80/udp"])
    await sandbox.set_network_rules([f"{SERVER}:80/udp", "[2001:db8::/64]:80"])
    assert [await ask(sandbox, SERVER6, port) for port in (80, 81)] == [NODE6, REFUSED]
    assert await ask(sandbox, NODE6, 80) == REFUSED
    for server in (SERVER, SERVER6):
        assert await ask(sandbox, server, 80, "udp", size=5000) == "5000"
        assert await ask(sandbox, server, 81, "udp", size=5000) == REFUSED
    assert (await sandbox.denials()).targets[f"[{SERVER6}]:81/tcp"] == 1


async def test_the_narrowest_rule_decides(start):
    sandbox = await start(f"198.51.100.0/24:80-81 !{SERVER} {SERVER}:81")
    found = [await ask(sandbox, host, port) for host in (SERVER, OTHER_SERVER) for port in (80, 81)]
    assert found == [REFUSED, NODE, NODE, NODE]


async def test_a_wide_range_opens_neither_the_node_nor_link_local_nor_a_neighbour(lab, start):
    sandbox, neighbour = await start("0.0.0.0/0"), await start("0.0.0.0/0")
    await neighbour.start("python3 -m http.server 80")
    await eventually(lambda: succeeds(neighbour, ": >/dev/tcp/127.0.0.1/80"))
    lab.node.run("ip address add 203.0.113.9/32 dev wan")
    guarded = [NODE, "203.0.113.9", LINK_LOCAL]
    assert await ask(sandbox, SERVER, 80) == NODE
    for host in (*guarded, "240.214.0.2", await neighbour.address()):
        assert await ask(sandbox, host, 80) == REFUSED
    await sandbox.set_network_rules([f"{host}:80" for host in guarded])
    assert REFUSED not in [await ask(sandbox, host, 80) for host in guarded]


async def test_two_sandboxes_meet_only_if_each_names_the_other(start):
    caller, server = await start("pypi"), await start("pypi")
    await server.start("python3 -m http.server 80")
    await eventually(lambda: succeeds(server, ": >/dev/tcp/127.0.0.1/80"))
    await caller.set_network_rules([f"{await server.address()}:80"])
    assert await ask(caller, await server.address(), 80) == REFUSED
    await server.set_network_rules([await caller.address()])
    assert await succeeds(caller, f"curl --fail {await server.address()}")


async def test_a_change_cuts_the_connections_that_it_forbids_and_no_other(start):
    sandbox = await start([f"{SERVER}:80-81"])
    shell = await sandbox.open_shell()
    await shell.run(f"exec 4<>/dev/tcp/{SERVER}/80 5<>/dev/tcp/{SERVER}/81; read <&4; read <&5")
    await sandbox.set_network_rules(["198.51.100.0/24:80"])
    assert (await shell.run("echo still >&4; head -1 <&4", timeout=scaled(30))).stdout == "still\n"
    cut = await shell.run("cat <&5", timeout=scaled(30))
    assert (cut.exit_code, cut.timed_out) == (1, False)


async def test_a_port_scan_is_refused_at_once_and_counted_in_full(start):
    sandbox = await start("pypi")
    scan = (
        f"for port in $(seq 500); do : >/dev/tcp/{SERVER}/$port; done 2>&1 | grep -c 'connect: C'"
    )
    assert (await sandbox.run_shell(scan, timeout=scaled(60))).stdout == "500\n"
    denials = await sandbox.denials()
    assert (denials.connections, len(denials.targets)) == (500, 16)


async def test_rules_hold_while_the_daemon_and_the_gateway_stand_still(lab, start):
    sandbox = await start([f"{SERVER}:80"])
    called = asyncio.Event()
    loop = asyncio.get_running_loop()

    def hold(connection):
        loop.call_soon_threadsafe(called.set)
        assert go.wait(scaled(60))
        connection.sendall(b"go\n")
        heard.append(connection.recv(99))

    go, heard = threading.Event(), []
    with servers.serving(lab.world.bound(SERVER), hold) as port:
        await sandbox.set_network_rules([f"{SERVER}:80", f"{SERVER}:{port}"])
        attempts = f"for p in 80 81; do (: >/dev/tcp/{SERVER}/$p) 2>/log; echo -n $?; done"
        await sandbox.start(f"exec 3<>/dev/tcp/{SERVER}/{port}; read <&3; echo $({attempts}) >&3")
        await called.wait()
        lab.cluster.kill("node1")
        gateway = pidfile.holder(lab.cluster.home.node("node1").gateway_pid_file)
        os.kill(gateway, signal.SIGSTOP)
        try:
            go.set()
            await eventually(lambda: heard)
        finally:
            os.kill(gateway, signal.SIGCONT)
            lab.cluster.up()
    assert heard == [b"01\n"]
    assert (await sandbox.denials()).targets == {f"{SERVER}:81/tcp": 1}


async def test_the_node_does_not_become_a_router_for_others(lab, start):
    await start([SERVER])
    with netlab.lab() as (_, guest):
        near = f"/proc/{os.getpid()}/fd/{lab.node.namespace}"
        guest.run(f"ip link del lan; ip link add lan type veth peer name side netns {near}")
        lab.node.run("ip address add 10.9.0.1/24 dev side; ip link set side up")
        guest.run("ip address add 10.9.0.2/24 dev lan; ip link set lan up")
        guest.run("ip route add default via 10.9.0.1")
        wait_until(lambda: lab.node.run("cat /proc/sys/net/ipv4/conf/side/forwarding") == "1\n")
        with (
            guest.bound("10.9.0.2", kind=socket.SOCK_DGRAM) as stranger,
            lab.world.bound(SERVER, 0, socket.SOCK_DGRAM) as listener,
            lab.node.bound(NODE, kind=socket.SOCK_DGRAM) as node,
        ):
            listener.settimeout(scaled(30))
            node.sendto(b"first", listener.getsockname())
            assert listener.recv(99) == b"first"
            guest.run("bash -c ': >/dev/tcp/10.9.0.1/80'")  # Now each knows its neighbour.
            stranger.sendto(b"forwarded", listener.getsockname())
            node.sendto(b"last", listener.getsockname())
            assert listener.recv(99) == b"last"


@pytest.mark.parametrize("firewall", FIREWALLS)
@pytest.mark.slow_but("Docker's")
def test_a_firewall_that_drops_keeps_its_rules_and_is_left_as_it_was(firewall):
    script = f"#!/bin/bash\nhead -1 </dev/tcp/{SERVER}/80; head -1 </dev/tcp/{OTHER_SERVER}/80"
    with small_world(FIREWALLS[firewall]) as lab:
        before = lab.node.run(STATE)
        with cluster_on(lab.node, "--nodes 2" * (firewall == "a site's")) as cluster:
            for node in cluster.json("dsec status --json")["nodes"]:
                flags = (
                    f"-w {node['name']} --image host --network 198.51.100.0/24 -t {scaled(1):.0f}"
                )
                task = cluster.finish(flags, stdin=script)
                assert (task["state"], task["stdout"]) == ("FAILED", f"{NODE}\n")
            assert lab.node.run(STATE) != before
            if firewall == "Docker's":
                assert "-A FORWARD -j DOCKER-USER" in lab.node.run("iptables -S")
                os.kill(pidfile.holder(cluster.home.node("node1").gateway_pid_file), signal.SIGKILL)
        wait_until(lambda: "dsec" not in lab.node.run("ip -brief link"))
        assert lab.node.run(STATE) == before


@pytest.mark.timeout(300)
@pytest.mark.slow
async def test_nothing_is_left_after_a_thousand_sandboxes_and_a_killed_daemon():
    count = 1000 if scaled(1) == 1 else 30
    with small_world() as lab:
        before = lab.node.run(STATE)
        with cluster_on(lab.node) as cluster:
            args = Args(network_rules=["pypi", f"{SERVER}:80"], name="crowd")
            async with DSecClient(cluster.url) as client:
                crowd = []
                async for sandbox in client.run_containers(args, count):
                    crowd.append(sandbox)
                    if len(crowd) == count // 2:
                        cluster.kill("node1")
                        await asyncio.to_thread(cluster.up)
                reached = (succeeds(each, f": >/dev/tcp/{SERVER}/80") for each in crowd)
                assert all(await asyncio.gather(*reached))
                gateway = pidfile.holder(cluster.home.node("node1").gateway_pid_file)
                assert links_of(gateway) == count
                full_bytes = map_bytes_of(gateway)
                await client.stop(name="crowd")
                cluster.kill("node1")
                await asyncio.to_thread(cluster.up)
            await eventually(lambda: not links_of(gateway))
            await eventually(lambda: map_bytes_of(gateway) <= full_bytes / 5)
        assert lab.node.run(STATE) == before


def map_bytes_of(gateway):
    """Of the map of rules. Before Linux 6.4 the kernel does not say, and this is zero."""
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 4):
        return 0
    infos = (path.read_text() for path in Path(f"/proc/{gateway}/fdinfo").iterdir())
    with suppress(FileNotFoundError):
        trie = next(info for info in infos if "map_type:\t11\n" in info)
        return int(re.search(r"memlock:\s+(\d+)", trie)[1])
    return map_bytes_of(gateway)


def links_of(gateway):
    for path in Path(f"/proc/{gateway}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(path).startswith("net:"):
                with path.open("rb") as namespace:
                    names = netlab.Host(namespace.fileno()).run("ip -brief link")
                if "keeper" in names:
                    return names.count("sandbox")
    raise AssertionError("the gateway has no namespace")
