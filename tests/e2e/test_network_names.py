"""Rules by name, which need neither root nor eBPF. The servers are on the node's loopback."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pip
import pytest

from dsec import pidfile
from libdsec import DSecClient, InvalidRequest, LimitExceeded, SandboxEnded, State, Unsupported
from libdsec import DSecContainerRunArgs as Args
from tests.support import servers
from tests.support.accounts import current_account
from tests.support.clusters import private_cluster
from tests.support.sandboxes import eventually, succeeds
from tests.support.waiting import scaled

pytestmark = pytest.mark.kernel

CURL = "curl --silent --show-error --fail-with-body --cacert /ca.pem"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    secure, certificate = servers.secure_web(tmp_path_factory.mktemp("tls"), "a.test", "b.test")
    with ExitStack() as stack:
        index, registry, plain, tls = (
            stack.enter_context(servers.serving(servers.loopback(), handle))
            for handle in (servers.web, servers.web, servers.web, secure)
        )
        config = f"""
            [network]
            proxy_connections = 20
            [services.pypi]
            mirror = "http://127.0.0.1:{index}/simple"
            [services.npm]
            mirror = "http://localhost:{registry}/"
            [services.down]
            hosts = ["down.test:1"]
            address = "127.0.0.1"
            [services.apt]
            mirror = "http://127.0.0.1:{plain}/apt/"
        """
        for name in "ab":
            hosts = f'["{name}.test:{plain}", "{name}.test:{tls}"]'
            config += f'[services.{name}]\nhosts = {hosts}\naddress = "127.0.0.1"\n'
        yield SimpleNamespace(config=config, plain=plain, tls=tls, certificate=certificate)


@pytest.fixture(scope="module", params=["own cluster", "ordinary user's cluster"])
def node(request, site, ordinary_user):
    account = current_account() if request.param == "own cluster" else ordinary_user
    with private_cluster(account, site.config) as cluster:
        cluster.up("--cpus 4 --mem 8G")
        yield cluster


@pytest.fixture
async def start(node, site):
    async def start(rules, **args):
        sandbox = await client.run_container(Args(network_rules=rules, name="names", **args))
        await sandbox.write_file("/ca.pem", site.certificate)
        return sandbox

    async with DSecClient(node.url) as client:
        yield start
        await client.stop(name="names")


async def said(sandbox, command):
    result = await sandbox.run_shell(command, timeout=scaled(30))
    assert not result.timed_out
    return result.stdout + result.stderr


@pytest.mark.slow_but("own cluster")
async def test_pip_installs_from_the_mirror_with_no_set_up_and_npm_is_refused(start):
    sandbox = await start({"pypi": True, "npm": False})
    await sandbox.upload(Path(pip.__file__).parent, "/tools/")
    install = "PYTHONPATH=/tools python3 -m pip install -q --disable-pip-version-check -t /site"
    assert "hello" in await said(sandbox, f"{install} greeting && python3 /site/greeting.py")
    assert "resolve host: npm." in await said(sandbox, f"{CURL} $NPM_CONFIG_REGISTRY")
    assert list((await sandbox.denials()).targets) == ["npm.dsec.internal"]


async def test_two_services_behind_one_address_are_told_apart(start, site):
    sandbox = await start("a")
    gateway = (await said(sandbox, "getent ahostsv4 a.test")).split()[0]
    for scheme, port, refusal in (
        ("http", site.plain, "don't allow"),
        ("https", site.tls, "denied"),
    ):
        assert await said(sandbox, f"{CURL} {scheme}://a.test:{port}/x") == f"a.test:{port}/x\n"
        forced = f"{CURL} --resolve b.test:{port}:{gateway} {scheme}://b.test:{port}/x"
        assert refusal in await said(sandbox, forced)
        assert refusal in await said(sandbox, f"{CURL} {scheme}://{gateway}:{port}/x")
    assert (await sandbox.denials()).targets == {
        f"b.test:{site.plain}": 1,
        f"{gateway}:{site.plain}": 1,
        f"b.test:{site.tls}": 1,
        f"(no name):{site.tls}": 1,
    }


@pytest.mark.parametrize(
    "second",
    [
        "GET /secret HTTP/1.1\r\nHost: b.test",
        "GET http://b.test/secret HTTP/1.1\r\nHost: a.test",
        "CONNECT b.test:80 HTTP/1.1\r\nHost: a.test",
    ],
)
async def test_each_request_on_a_connection_is_checked(start, site, second):
    sandbox = await start("a")
    first = "POST /open HTTP/1.1\r\nHost: a.test\r\nContent-Length: 4\r\n\r\nbody"
    await sandbox.write_file("/requests", f"{first}{second}\r\n\r\n")
    heard = await said(sandbox, f"exec 3<>/dev/tcp/a.test/{site.plain}; cat /requests >&3; cat <&3")
    assert "a.test/open\nbodyHTTP/1.1 403" in heard
    assert heard.count("HTTP/1.1 200") == 1


async def test_a_large_body_passes_whole_both_ways(start, site):
    sandbox = await start("a")
    await sandbox.run_shell("head -c 20M /dev/urandom >/data")
    for url in (f"http://a.test:{site.plain}", f"https://a.test:{site.tls}"):
        assert await succeeds(
            sandbox, f"{CURL} --data-binary @/data {url} | tail -n+2 | cmp - /data"
        )


async def test_apts_hosts_lead_to_the_mirror(start, site):
    heard = await said(await start("apt"), f"{CURL} http://deb.debian.org/debian/InRelease")
    assert heard == f"127.0.0.1:{site.plain}/apt/debian/InRelease\n"


async def test_a_name_of_the_users_own_does_not_lead_to_the_node(start, site):
    sandbox = await start([f"*:{site.plain}", "a"])
    gateway = (await said(sandbox, "getent ahostsv4 a.test")).split()[0]
    forged = f"{CURL} -H 'Host: localhost' http://{gateway}:{site.plain}/"
    assert "don't allow localhost" in await said(sandbox, forged)


async def test_a_server_that_is_down_is_told_from_one_that_is_denied(start):
    sandbox = await start("down")
    assert "can't reach down.test:1" in await said(sandbox, f"{CURL} down.test:1")
    assert (await sandbox.denials()).targets == {"down.test:1 (unreachable)": 1}


async def test_a_sandbox_keeps_its_own_ports(start):
    listen = "python3 -c 'import socket; [socket.create_server((\"\", p)) for p in (53, 80, 443)]'"
    assert await succeeds(await start("apt"), listen)


async def test_rules_come_later_reach_open_shells_and_cut_connections_when_they_go(start, site):
    sandbox = await start({"npm": False})
    assert (await sandbox.address(), await said(sandbox, "grep -c eth0 /proc/net/dev")) == (
        None,
        "0\n",
    )
    shell, fetch = await sandbox.open_shell(), f"{CURL} $PIP_INDEX_URL/greeting/"
    assert (await shell.run(fetch)).exit_code == 6
    assert (await sandbox.denials()).connections > 0
    await sandbox.set_network_rules({"pypi": True, "a": True})
    assert servers.WHEEL in (await shell.run(fetch)).stdout
    endless = "POST / HTTP/1.1\\r\\nHost: a.test\\r\\nContent-Length: 9\\r\\n\\r\\n"
    script = f"exec 3<>/dev/tcp/a.test/{site.plain}; printf '{endless}' >&3; touch /up; cat <&3"
    reader = await sandbox.start(script)
    await eventually(lambda: succeeds(sandbox, "test -e /up"))
    await sandbox.set_network_rules("pypi")
    assert (await reader.wait()).stdout == ""
    assert (await shell.run(fetch)).exit_code == 0
    await sandbox.set_network_rules({})
    assert (await shell.run(fetch)).exit_code == 6


async def test_a_fork_has_the_rules_of_the_moment(start, site):
    sandbox = await start("a,b")
    await sandbox.set_network_rules("b")
    (fork,) = await sandbox.fork(1)
    assert await succeeds(fork, "getent hosts b.test && ! getent hosts a.test")


async def test_connections_past_the_limit_are_refused(start, site):
    sandbox, url = await start("a"), f"http://a.test:{site.plain}/"
    hold = f"for n in $(seq 20); do exec {{fd}}<>/dev/tcp/a.test/{site.plain}; done"
    assert await succeeds(sandbox, f"{hold}; ! {CURL} {url}")
    await eventually(lambda: succeeds(sandbox, f"{CURL} {url}"))


@pytest.mark.parametrize("kind", ["--image host", "--host-job"])
def test_a_batch_task_has_its_rules_and_its_denials_are_kept(node, site, kind):
    script = (
        f"curl -s a.test:{site.plain}/x; curl -s b.test:{site.plain}; getent hosts $'\\e[2J.x'; :"
    )
    task = node.finish(f"{kind} --network a", stdin=f"#!/bin/bash\n{script}")
    assert task["stdout"] == f"a.test:{site.plain}/x\n"
    assert node.json(f"dctl show {task['id']} --json")["denials"]["targets"]["b.test"] == 1
    shown = node.output(f"dctl show {task['id']}")
    assert "b.test (1)" in shown
    assert "\x1b" not in shown


def test_dctl_network_shows_and_changes_the_rules_of_running_tasks(node):
    job = node.submit("--image host --array 0-1 --network pypi --wrap 'sleep 600'")
    node.wait_for_state(job, "RUNNING")
    assert "a,!b" in node.output(f"dctl network {job}_1 a '!b'")
    assert [task["network"] for task in node.json(f"dctl network {job} --json")] == [
        {"pypi": True},
        {"a": True, "b": False},
    ]
    assert node.run(f"dexec {job}_1 -- getent hosts a.test", check=False).returncode == 0
    assert "no service 'pipy'" in node.refused(f"dctl network {job} pipy")
    assert node.json(f"dctl show {job}_1 --json")["rules"] == {"network": {"a": True, "b": False}}
    node.run(f"dctl network {job} none")
    assert node.run(f"dexec {job}_1 -- getent hosts a.test", check=False).returncode == 2
    node.run(f"dcancel {job}")
    node.wait(job)
    assert "is running" in node.refused(f"dctl network {job} a")


async def test_ports_that_no_sandbox_needs_make_room_and_can_come_back(start, site):
    for first in range(2000, 2120, 30):
        await (await start([f"x.test:{port}" for port in range(first, first + 30)])).stop()
    assert await succeeds(await start("a"), f"{CURL} a.test:{site.plain}")
    with pytest.raises(LimitExceeded, match="32 different ports"):
        await start([f"x.test:{port}" for port in range(2000, 2033)])


async def test_an_unknown_service_is_an_error_that_lists_the_known_ones(node, start):
    assert "the services are a, apt, b, conda" in node.refused("dsub --network pipy --wrap true")
    with pytest.raises(InvalidRequest, match="no service 'pipy'"):
        await start({"pipy": False})


async def test_an_address_without_root_is_an_error_that_says_what_to_install(rootless_cluster):
    task = rootless_cluster.finish("--image host --network 198.51.100.2:443 --wrap true")
    assert task["state"] == "BOOT_FAIL"
    assert "python3-bpfcc" in task["reason"]
    async with DSecClient(rootless_cluster.url) as client, await client.run_container() as sandbox:
        with pytest.raises(Unsupported, match="run it as root"):
            await sandbox.set_network_rules(["198.51.100.2"])
        assert await succeeds(sandbox, "true")


async def test_names_work_while_the_daemon_is_down_and_rules_change_after(node, start, site):
    sandbox = await start("b")
    await sandbox.set_network_rules("a")
    await sandbox.start(f"while sleep 0.1; do {CURL} a.test:{site.plain}/{sandbox.id}; done")
    node.kill("node1")
    servers.Web.asked.clear()
    await eventually(lambda: servers.Web.asked[f"/{sandbox.id}"] > 1)
    node.up()
    assert node.json(f"dctl network {sandbox.id} --json")[0]["network"] == {"a": True}
    await sandbox.set_network_rules("b")
    assert await succeeds(sandbox, f"{CURL} b.test:{site.plain} && ! getent hosts a.test")
    # The new daemon has a launcher of its own, and without root another user namespace.
    assert await succeeds(await start("a"), f"{CURL} a.test:{site.plain}")


async def test_the_gateways_death_is_the_platforms_failure(node, start, site):
    linked, unlinked = await start("a"), await start({})
    script = f"[ $DSEC_ATTEMPT = 2 ] || sleep 600; curl -s a.test:{site.plain}/x"
    job = node.submit("--image host --network a", stdin=script)
    node.wait_for_state(job, "RUNNING")
    os.kill(pidfile.holder(node.home.node("node1").gateway_pid_file), signal.SIGKILL)
    with pytest.raises(SandboxEnded, match="gateway died") as ended:
        await linked.run_shell("sleep 600")
    assert ended.value.state is State.NODE_FAIL
    assert await succeeds(unlinked, "true")
    (task,) = node.wait(job)
    assert (task["attempts"], node.log(task)) == (2, f"a.test:{site.plain}/x\n")
