"""Health, metrics and nodes that drain themselves, on real daemons."""

import hashlib
import json
import re
import urllib.request
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dsec import api, calls
from dsec.config import Monitoring
from dsec.dsecslurmd.desk.server import Desk
from dsec.dsecslurmd.monitoring import add_monitoring
from tests.support.clusters import private_cluster, public_folder
from tests.support.waiting import wait_until

TOKEN = "a token for Prometheus"
CONFIG = f"""
[controller]
listen = "127.0.0.1:0"
[node]
listen = "127.0.0.1:0"
[monitoring]
health_program = ["sh", "-c", "! cat {{folder}}/$DSEC_NODE_NAME 2>/dev/null"]
health_interval_s = 0.2
scrape_token_sha256 = "{hashlib.sha256(TOKEN.encode()).hexdigest()}"
log_tasks = true
"""


def ask(url, token="", method="GET"):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, headers=headers, method=method)) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        with error:
            return error.status, error.read().decode()


def scrape(url):
    status, text = ask(f"{url}/metrics", TOKEN)
    assert status == 200, text
    return {
        " ".join(
            [sample.name, *(value for _, value in sorted(sample.labels.items()))]
        ): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def node1(site):
    return site.call(api.NODES, api.Nothing())[0]


def wait_for_node(site, state):
    return wait_until(lambda: (node := node1(site)).state == state and node, f"node1 to be {state}")


@pytest.fixture(scope="module")
def site(ordinary_user):
    """An ordinary user's, so that a folder's mode can break its node."""
    with (
        public_folder(ordinary_user) as folder,
        private_cluster(ordinary_user, CONFIG.format(folder=folder)) as site,
    ):
        site.up("--cpus 2 --mem 4G")
        site.fault = folder / "node1"
        site.log_text = (site.home.logs / "dsecctld.log").read_text
        site.tcp = re.search(r"http://[^\s,]+", site.log_text())[0]
        (group,) = json.loads(ask(site.tcp + api.SCRAPE_TARGETS.path, TOKEN)[1])
        assert group["labels"]["node"] == "node1"
        site.node_tcp = f"{group['labels']['__scheme__']}://{group['targets'][0]}"
        wait_until(lambda: ask(f"{site.node_tcp}/v1/health?ready=true")[0] == 200)
        yield site


def test_on_a_node_nothing_but_health_answers_without_a_token(site):
    app = Desk({}, SimpleNamespace()).app()
    add_monitoring(app, None, Monitoring())
    targets = [(route.method, route.resource.canonical) for route in app.router.routes()]
    assert {("GET", calls.PATH), ("GET", api.METRICS.path)} <= set(targets)
    for method, path in targets:
        for token in ("", "wrong"):
            status, _ = ask(site.node_tcp + re.sub(r"\{.*?\}", "1", path), token, method)
            assert status == (200 if path == api.HEALTH.path else 401), path


def test_the_token_for_metrics_opens_no_job_and_no_sandbox(site):
    assert ask(site.tcp + api.QUEUE.path, TOKEN)[0] == 401
    assert ask(site.node_tcp + api.GUARDING.path, TOKEN)[0] == 401


def test_metrics_and_the_log_follow_the_tasks(site):
    before, node_before = scrape(site.tcp), scrape(site.node_tcp)
    job = site.submit("--image host -a 0-2 --wrap 'exit $((DSEC_ARRAY_TASK_ID == 2))'")
    site.wait(job)
    sleepers = site.submit("--image host -a 0-4 --wrap 'sleep 600'")
    wait_until(lambda: site.states(sleepers).count("RUNNING") == 2)
    now, node_now = scrape(site.tcp), scrape(site.node_tcp)
    site.run(f"dcancel {sleepers}")
    site.wait(sleepers)

    for state, count in (("COMPLETED", 2), ("FAILED", 1)):
        name = f"dsec_tasks_ended_total {state}"
        assert now[name] - before[name] == count
        name = f"dsec_node_attempts_ended_total {state}"
        assert node_now[name] - node_before[name] == count
    assert node_now["dsec_node_starts_total"] - node_before["dsec_node_starts_total"] == 5
    assert now["dsec_tasks RUNNING"] == node_now["dsec_node_sandboxes running"] == 2
    assert now["dsec_tasks PENDING"] == now["dsec_tasks_pending turn"] == 3
    assert now["dsec_nodes allocated"] == 1
    assert now["dsec_partition_offered_cpus reserved main"] == 2
    assert now["dsec_partition_free_cpus reserved main"] == 0
    assert now["dsec_commits_seconds_total"] > before["dsec_commits_seconds_total"]
    assert min(now["process_open_fds"], node_now["process_open_fds"]) > 0
    assert re.search(rf"{job}_2\.1: .* on node1 ended as FAILED", site.log_text())


def test_a_node_is_drained_for_as_long_as_the_sites_check_fails(site):
    site.write("fault", "checking\nfan 2 has \x1b[2Jstopped\n").rename(site.fault)
    wait_for_node(site, "drained")
    assert "the health check failed: fan 2 has  [2Jstopped" in site.output("dinfo")
    assert ask(f"{site.node_tcp}/v1/health")[0] == 200
    status, text = ask(f"{site.node_tcp}/v1/health?ready=true")
    assert (status, "fan" in text) == (503, False)
    assert scrape(site.node_tcp)["dsec_node_check_failing program"] == 1
    job = site.submit("--image host --wrap true")
    assert site.json("dq --json")[0]["reason"] == "ReqNodeNotAvail"
    site.fault.unlink()
    assert site.wait(job)[0]["state"] == "COMPLETED"


def test_a_node_that_cannot_write_its_folder_drains_itself(site):
    file = site.home.node("node1").path / "health"
    wait_until(file.exists)
    file.chmod(0o400)
    assert "disk can't be written" in wait_for_node(site, "drained").reason
    file.chmod(0o600)
    wait_for_node(site, "idle")


def test_a_node_that_can_start_nothing_drains_itself_and_spares_the_rest_of_the_queue(site):
    sandboxes = site.home.node("node1").sandboxes
    site.finish("--image host --wrap true")
    wait_until(lambda: not any(sandboxes.iterdir()))
    sandboxes.chmod(0o500)
    try:
        job = site.submit("--image host -a 1-8%1 --wrap true")
        reason = wait_for_node(site, "drained").reason
    finally:
        sandboxes.chmod(0o700)
    assert "tasks fail to start" in reason
    assert "Permission denied" in reason
    assert [task["state"] for task in site.wait(job)] == ["BOOT_FAIL"] * 2 + ["COMPLETED"] * 6
    assert re.search(rf"{job}_3\.1: .* NODE_FAIL .* the task is PENDING", site.log_text())


def test_a_users_own_failed_starts_drain_nothing(site):
    changes = site.log_text().count("WARNING node node1")
    site.run("mkdir data")
    job = site.submit("--image host --hold -a 1-12 --bind data:/data --wrap true")
    site.run(f"rmdir data && dctl release {job}")
    assert {(task["state"], task["attempts"]) for task in site.wait(job)} == {("BOOT_FAIL", 1)}
    assert node1(site).reason == ""
    assert site.log_text().count("WARNING node node1") == changes
