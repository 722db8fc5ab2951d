"""Three hosts with a real sshd each, deployed by one command, on PostgreSQL and SeaweedFS."""

import json
import os
import re
import shutil
import signal
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.harness.postgres import postgres
from dsec import pidfile
from tests.support.accounts import current_account
from tests.support.clusters import fail_on_traceback, private_cluster, public_folder
from tests.support.logs import LogWatch
from tests.support.ssh_hosts import Lan, new_ssh_key, stop_node
from tests.support.terminal import Terminal
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces take CAP_NET_ADMIN"),
]

ROOT = Path(__file__).parents[2]
DEPLOY = "dsec deploy --json -F ssh_config --cpus 2 --mem 4G"
SECRET = "correct-horse-battery"
TRAINER = """
from libdsec.sync import DSecClient, DSecContainerRunArgs
with DSecClient() as client, client.run_container(DSecContainerRunArgs()) as sandbox:
    sandbox.write_file("/note", b"%s")
    print(sandbox.run_shell("cat /note").stdout)
"""


@pytest.fixture(scope="module")
def shard():
    """`head` deploys. `client` is a fourth host, with a URL, a token and the CA's certificate."""
    with ExitStack() as stack:
        account = current_account()
        lan = Lan(stack, stack.enter_context(public_folder(account)))
        first, fourth = lan.host(1), lan.host(20)
        database = stack.enter_context(postgres(first.address, ["nsenter", f"--net={first.path}"]))
        url = f"https://{first.address}:6817"
        config = f'[controller]\nlisten = "0.0.0.0:6817"\nurls = ["{url}"]\n'
        config += database.config(database.new_database()) + lan.s3_server(first)
        head = stack.enter_context(private_cluster(account, config, first.entered))
        head.env |= {"SSL_CERT_FILE": str(lan.site_ca), "SSH_AUTH_SOCK": str(head.folder / "agent")}
        head.up("--nodes 0")
        hosts = {f"node0{n}": lan.ssh_host(10 + n, f"node0{n}") for n in (1, 2, 3)}
        watches = [LogWatch(host.home) for host in hosts.values()]
        _write_ssh_config(head, lan, hosts)
        head.start('exec ssh-agent -D -a "$SSH_AUTH_SOCK"')
        wait_until((head.folder / "agent").exists)
        head.run(f"ssh-add {lan.user_key}")

        client = Terminal(stack.enter_context(public_folder(account)), account, DSEC_URL=url)
        stack.callback(client.close)
        client.within = fourth.entered
        client.env["DSEC_TOKEN"] = head.output("dproject token create ada").strip()
        client.env["DSEC_CA"] = str(client.write("ca.pem", head.home.ca.read_text()))
        first_run = verdicts(head.run(f"{DEPLOY} 'node[01-03]'", timeout_s=400))
        assert first_run == ["started"] * 3
        yield SimpleNamespace(
            lan=lan, first=first, fourth=fourth, head=head, hosts=hosts, client=client
        )
        for watch in watches:
            fail_on_traceback(watch)


def _write_ssh_config(head, lan, hosts):
    """The first by the agent, the second by a file, and the third by way of the first."""
    head.write("known", "".join(f"{host.address} {host.public_key}" for host in hosts.values()))
    head.run("ssh-keygen -H -f known")
    head.write("names", "".join(f"Host {h.name}\n HostName {h.address}\n" for h in hosts.values()))
    head.write(
        "ssh_config",
        f"Include {head.folder}/names\n"
        f"Host node02\n IdentityAgent none\n IdentityFile {lan.user_key}\n"
        "Host node03\n ProxyJump node01\n"
        f"Host *\n UserKnownHostsFile {head.folder}/known\n GlobalKnownHostsFile /dev/null\n"
        f" IdentityFile {head.folder}/missing\n",
    )


def verdicts(done):
    return [each["verdict"] for each in json.loads(done.stdout)]


def pids(shard):
    return [pidfile.holder(host.home.node(name).pid_file) for name, host in shard.hosts.items()]


def another_release(shard, name, last_line):
    """The variables with which `dsec` is a copy that has one line more."""
    for package in ("dsec", "libdsec"):
        shutil.copytree(ROOT / package, shard.head.folder / name / package)
    with (shard.head.folder / name / "dsec/dsecslurmd/reach.py").open("a") as file:
        print(last_line, file=file)
    return {"PYTHONPATH": str(shard.head.folder / name)}


def test_a_second_run_changes_nothing(shard):
    before = pids(shard)
    assert verdicts(shard.head.run(f"{DEPLOY} 'node[01-03]'")) == ["unchanged"] * 3
    assert pids(shard) == before
    assert all(before)


def test_a_host_that_is_unfit_or_not_trusted_is_named_and_stops_no_other(shard):
    head, one = shard.head, shard.hosts["node01"]

    def said(settings="", flags="", hosts="node01"):
        head.write("other_config", f"{settings}\nInclude {head.folder}/ssh_config\n")
        return head.refused(f"dsec deploy --check -F other_config {flags} {hosts}")

    stranger = new_ssh_key(head.folder / "stranger")
    head.write("wrong", f"{one.address} {Path(f'{stranger}.pub').read_text()}")
    assert "is not the one in your known hosts" in said(f"UserKnownHostsFile {head.folder}/wrong")
    assert "is not in your known hosts" in said(f"UserKnownHostsFile {head.folder}/fresh")
    assert "can't log in" in said("IdentityAgent none")
    assert "--python" in said(flags="--python python2.0")
    closed = said("Host node02\n Port 23\nHost *", hosts="'node[01-02]'")
    assert closed.startswith("node02  failed     no SSH connection to 198.51.100.12 port 23")
    assert "node01" not in closed

    assert "add --sudo" in said(flags="-l ada --home /var/lib/other")
    assert "sudo: a password is required" in said(flags="-l ada --sudo")

    lenient = f"UserKnownHostsFile {head.folder}/fresh\nStrictHostKeyChecking accept-new\n"
    lenient += f"ProxyCommand ssh -F {head.folder}/ssh_config -W %h:%p node02\n"
    head.write("other_config", f"{lenient}Include {head.folder}/ssh_config\n")
    assert "ready" in head.output("dsec deploy --check --sudo -F other_config node01")
    assert one.public_key.split()[1] in (head.folder / "fresh").read_text()


def test_an_ordinary_user_deploys_into_their_own_home_even_after_an_interruption(shard):
    head, host = shard.head, shard.hosts["node01"]
    (head.folder / "names").write_text(
        f"{(head.folder / 'names').read_text()}Host own\n HostName {host.address}\n User ada\n"
    )
    interrupted = head.start(f"exec {DEPLOY} own")
    wait_until(lambda: any(shard.lan.folder.glob("node01/ada/.local/state/dsec/releases/*/bin")))
    interrupted.send_signal(signal.SIGINT)
    assert "Traceback" not in interrupted.communicate()[1]
    assert interrupted.returncode == 128 + signal.SIGINT
    try:
        assert verdicts(head.run(f"{DEPLOY} own", timeout_s=400)) == ["started"]
        assert shard.client.output("drun --image host -w own echo hello") == "hello\n"
    finally:
        head.run("ssh -F ssh_config own .local/state/dsec/current/bin/dsec down --force")
    assert "that of the node node01" in head.refused(f"{DEPLOY} -l root own")


def test_an_upgrade_goes_node_by_node_under_running_tasks_and_stops_at_a_bad_release(shard):
    head, client = shard.head, shard.client
    script = "--image host --wrap 'until [ -e /go ]; do sleep 0.5; done; hostname'"
    jobs = [int(client.output(f"dsub --parsable -w {name} {script}")) for name in shard.hosts]
    for job in jobs:
        head.wait_for_state(job, "RUNNING")
    before = pids(shard)

    bad = another_release(shard, "bad", "Reach.settings = lambda *_: exit('it is broken')")
    done = head.run(f"{DEPLOY} 'node[01-02]'", env=bad, check=False, timeout_s=400)
    assert (done.returncode, verdicts(done)) == (1, ["failed", "left"])
    assert re.search(r"it is broken.*it runs \S+ again", done.stderr)
    assert pids(shard)[1:] == before[1:]

    log = head.home.logs / "dsecctld.log"
    logged = len(log.read_text())
    good = another_release(shard, "good", "# Newer.")
    done = head.run(f"{DEPLOY} 'node[01-03]'", env=good, timeout_s=400)
    assert verdicts(done) == ["restarted"] * 3
    events = re.findall(r"node (\w+) has (disconnected|joined)", log.read_text()[logged:])
    assert events == [(name, what) for name in shard.hosts for what in ("disconnected", "joined")]
    for host, pid in zip(shard.hosts.values(), pids(shard), strict=True):
        current = (host.home.path / "current").readlink()
        assert str(current) in Path(f"/proc/{pid}/cmdline").read_text()
        (reach,) = (host.home.path / current).glob("lib/*/site-packages/dsec/dsecslurmd/reach.py")
        assert "# Newer." in reach.read_text()
        assert len(list(host.home.path.glob("releases/*"))) == 2

    for job in jobs:
        client.run(f"dexec {job} -- touch /go", check=False)
        assert [(t["state"], t["attempts"]) for t in head.wait(job)] == [("COMPLETED", 1)]


def test_a_trainer_that_reaches_no_node_works_through_an_ingress(shard):
    head, client, edge = shard.head, shard.client, shard.lan.host(30)
    head.run(f"dsec enrol edge --ingress {edge.address}")
    ingress = Terminal(head.folder, head.account)
    ingress.within, trainer = edge.entered, shard.lan.host(31)
    trainer.run("ip route add prohibit 198.51.100.0/28")  # The controller and the nodes.
    outside = Terminal(client.folder, client.account)
    outside.within, outside.env = trainer.entered, dict(client.env)
    with closing(ingress), closing(outside):
        assert "serves" in ingress.start("exec dsecingress edge.json").stderr.readline()
        outside.refused("dinfo")
        outside.env["DSEC_URL"] = f"https://{edge.address}:6819"
        assert outside.output([sys.executable, "-c", TRAINER % SECRET]) == f"{SECRET}\n"


def test_a_sweep_crosses_the_network_encrypted_and_its_results_outlast_their_node(shard):
    head, client, count = shard.head, shard.client, 30
    client.write("workspace/word", SECRET)
    # Too much to ride in a row, so the output goes to the store.
    script = "yes $(cat word) | head -n 2000; echo $(cat word) $DSEC_ARRAY_TASK_ID | tee made.txt"
    client.write("run.sh", f"#!/bin/sh\n{script}\n")
    with shard.lan.recording() as traffic:
        flags = f"--workspace ./workspace -a 0-{count - 1} --collect made.txt"
        job = int(client.output(f"dsub --parsable --wait {flags} run.sh"))
        assert client.output([sys.executable, "-c", TRAINER % SECRET]) == f"{SECRET}\n"
        assert SECRET in client.output(f"dlog {job}_0")
        with shard.fourth.bound(shard.fourth.address, kind=socket.SOCK_DGRAM) as plain:
            plain.sendto(b"this is in the clear", (shard.first.address, 9))
            wait_until(lambda: b"this is in the clear" in traffic)
    assert len(traffic) > count * 2000 * len(SECRET)
    for word in (SECRET, client.env["DSEC_TOKEN"], "HTTP/1.1"):
        assert word.encode() not in traffic
    tasks = client.json(f"dacct -j {job} --json")
    assert {(task["state"], task["node"]) for task in tasks} == {
        ("COMPLETED", name) for name in shard.hosts
    }

    for host in shard.hosts.values():
        stop_node(host)
        shutil.rmtree(host.home.path)
    head.run("dsec revoke 'node[01-03]'")
    client.run(f"dcp {job}: got")
    for index in range(count):
        assert (client.folder / f"got/{index}/made.txt").read_text() == f"{SECRET} {index}\n"
    for index in {task["node"]: task["index"] for task in tasks}.values():
        wanted = f"{SECRET}\n" * 2000 + f"{SECRET} {index}\n"
        assert client.output(f"dlog {job}_{index}") == wanted

    assert "--readmit" in head.refused(f"{DEPLOY} node02")
    assert verdicts(head.run(f"{DEPLOY} --readmit node02", timeout_s=400)) == ["started"]
