"""A real Prometheus, with the settings and the alerts of docs/monitoring.md."""

import hashlib
import json
import re
import urllib.request
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import pytest

from benchmarks.harness.packages import need_conda_program
from benchmarks.harness.ports import free_ports
from tests.support.sites import new_site
from tests.support.waiting import wait_until

PAGE = (Path(__file__).parents[2] / "docs" / "monitoring.md").read_text()
POOL = """
[burst.unused]
nodes = "b1"
cpus = 1
memory_bytes = "1G"
start = ["false"]
stop = ["true"]
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_prometheus_finds_the_nodes_and_has_every_metric_that_the_page_names():
    prometheus = need_conda_program("prometheus", "prometheus")
    config = f'[monitoring]\nscrape_token_sha256 = "{hashlib.sha256(b"secret").hexdigest()}"\n'
    with new_site(config + POOL) as site:
        head, address = site.head, f"127.0.0.1:{free_ports(1)[0]}"
        site.join("far")
        head.write("dsec-token", "secret")
        head.write("dsec-ca.pem", head.home.ca.read_text())
        settings = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
        settings = settings.replace("/etc/prometheus", str(head.folder))
        settings = settings.replace("head:6817", site.url.removeprefix("https://"))
        head.write("prometheus.yml", "global: {scrape_interval: 1s}\n" + settings)
        head.start(f"exec {prometheus} --web.listen-address={address} 2>prometheus.log")

        def query(expression):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            url = f"http://{address}/api/v1/query?query={quote(expression)}"
            with suppress(OSError), opener.open(url) as reply:
                return [each["metric"] for each in json.load(reply)["data"]["result"]]

        wait_until(lambda: len(query("up == 1") or ()) == 2, "both daemons to be scraped")
        assert [each["node"] for each in query("dsec_node_linked == 1")] == ["far"]
        served = {each["__name__"] for each in query('{__name__=~"dsec_.*"}')}
        tables = PAGE[PAGE.index("| On the controller") : PAGE.index("Both also have")]
        first_cells = " ".join(re.findall(r"^\| (`.*?) \|", tables, re.MULTILINE))
        named = {f"dsec_{name}" for name in re.findall(r"`(\w+)`", first_cells)}
        assert served == named | {"dsec_build_info", "dsec_request_errors_total"}
        alerts = re.findall(r"^\| `(.*dsec_.*)` \|", PAGE, re.MULTILINE)
        assert [query(alert.replace("\\|", "|")) for alert in alerts] == [[]] * 5
