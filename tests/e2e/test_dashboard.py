"""The dashboard in Debian's Chromium, at a real cluster."""

import json
import re
import shlex

import pytest

from benchmarks.harness.browser import chromium
from tests.support.sites import new_site
from tests.support.waiting import scaled, wait_until

pytestmark = pytest.mark.slow

MARKUP = (
    """"'></td><img src=x onerror="document.title='run'"><script>alert(1)</script>&amp;${7*7}"""
)
# The state whose colour the map has at the marked task.
MARKED_STATE = """() => {
    const canvas = document.querySelector("canvas"), marker = document.querySelector(".marker");
    const pixel = canvas.getContext("2d").getImageData(marker.offsetLeft, marker.offsetTop, 1, 1);
    const colour = [...pixel.data.slice(0, 3)].map((n) => n.toString(16).padStart(2, "0")).join("");
    return ["COMPLETED", "FAILED", "CANCELLED", "RUNNING", "PENDING"].find(
        (state) => getComputedStyle(canvas).getPropertyValue(`--${state}`) === `#${colour}`);
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def open_dashboard(browser):
    """Its page fails the test by any script's error, breach of the policy, or request elsewhere."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(scaled(30) * 1000)

    def open_at(cluster):
        link, page = cluster.output("dsec dashboard").strip(), context.new_page()
        base = link.partition("login")[0]
        page.on("request", lambda sent: sent.url.startswith(base) or faults.append(sent.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda m: re.search("Policy|Trusted", m.text) and faults.append(m.text))
        page.goto(link)
        assert page.url == base
        return page

    yield open_at
    context.close()
    assert not faults


def shows(page, selector, text):
    __tracebackhide__ = True
    found = page.locator(selector)
    wait_until(lambda: any(text in each for each in found.all_text_contents()), f"{text!r}")


def test_markup_stays_text_wherever_a_user_can_put_it(cluster, open_dashboard):
    quoted = shlex.quote(MARKUP)
    script = f"echo {quoted}; printf '\\033[31mred\\033[0m\\n' >&2\n"
    script += f"printf %s {shlex.quote(json.dumps(MARKUP))} >$DSEC_RESULT"
    flags = f"-J {quoted} --comment {quoted} --label k={quoted} --image host -a 0-1"
    job = cluster.submit(f"{flags} --hold", stdin=script)
    page = open_dashboard(cluster)

    shows(page, f"tr[data-href='#/jobs/{job}']", "JobHeldUser")
    page.fill("#search", "onerror")
    page.get_by_text(MARKUP, exact=True).click()
    shows(page, "h1", MARKUP)
    shows(page, ".facts", f"k={MARKUP}")
    cluster.run(f"dctl release {job}")
    shows(page, ".output", MARKUP)
    shows(page, ".result", json.dumps(MARKUP))
    shows(page, "td code", json.dumps(MARKUP))
    page.get_by_role("button", name="stderr").click()
    wait_until(lambda: page.text_content(".output") == "red\n")

    assert page.locator("main img, main script").count() == 0
    assert page.title() == f"Job {job} · DSec"


def test_the_map_of_32768_tasks_is_live_and_leads_to_each(cluster, open_dashboard):
    job = cluster.submit("--image host --hold -a 0-32767 --wrap '[ $DSEC_ARRAY_TASK_ID = 20000 ]'")
    page = open_dashboard(cluster)
    page.fill("#search", f"{job}_20000")
    page.press("#search", "Enter")
    shows(page, ".task h2", f"{job}_20000")
    assert page.evaluate(MARKED_STATE) == "PENDING"

    cluster.run(f"dctl release {job}_[20000-20001]; dcancel {job}_[30000-32767]")
    shows(page, ".summary", "CANCELLED2,768")
    wait_until(lambda: page.evaluate(MARKED_STATE) == "COMPLETED")
    page.press("canvas", "ArrowRight")
    shows(page, ".task", "NonZeroExitCode")
    wait_until(lambda: page.evaluate(MARKED_STATE) == "FAILED")
    page.click("canvas", position={"x": 1, "y": 1})
    shows(page, ".task h2", f"{job}_0")
    page.get_by_role("button", name="CANCELLED").click()
    shows(page, ".lower tbody tr:first-child", f"{job}_30000")
    assert page.locator("main *").count() < 500


def test_output_denials_charts_and_nodes_are_live_through_a_restart(new_cluster, open_dashboard):
    cluster = new_cluster()
    script = "echo first; getent hosts blocked.invalid; until [ -e /tmp/go ]; do sleep 0.1; done"
    job = cluster.submit("--image host --network pypi", stdin=f"{script}; echo second")
    page = open_dashboard(cluster)
    shows(page, ".legend", "CPUs reserved25%")
    page.get_by_role("link", name="Nodes").click()
    shows(page, "tbody tr", "node1mixed11 / 4")
    page.goto(f"{page.url.partition('#')[0]}#/jobs/{job}")
    shows(page, ".output", "first")
    shows(page, ".denials", "blocked.invalid")

    cluster.kill("dsecctld")
    shows(page, "#status", "Reconnecting")
    cluster.up()
    cluster.run(f"dexec {job} -- touch /tmp/go", check=False)
    shows(page, ".task .head", "COMPLETED")
    wait_until(lambda: page.text_content(".output") == "first\nsecond\n")
    page.get_by_role("link", name="Jobs").click()
    wait_until(lambda: page.locator("polygon.solid").evaluate_all("(a) => a[0]?.getBBox().height"))

    page.get_by_role("button", name="Log out").click()
    page.reload()
    shows(page, "#problem", "dsec dashboard")


def test_a_token_sees_the_live_output_of_a_node_that_speaks_tls(open_dashboard):
    with new_site() as site:
        site.join("far")
        client = site.client()
        job = client.submit("--image host --wrap 'echo from afar; sleep 600'")
        page = open_dashboard(client)
        page.get_by_role("link", name=str(job), exact=True).click()
        shows(page, ".output", "from afar")
        shows(page, ".task .head", "RUNNING")
        client.run(f"dcancel {job}")
