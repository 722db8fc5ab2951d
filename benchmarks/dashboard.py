"""How quick the dashboard's page of a large array is, in Chromium."""

import random

import click

from benchmarks.harness.browser import chromium
from benchmarks.harness.cluster import private_cluster
from benchmarks.harness.report import Report
from dsec import api
from dsec.indices import IndexSet
from libdsec.transport.blocking import Connection

# Goes to an address, and gives the milliseconds of the next updates that start after that.
UPDATES = """([hash, wanted]) => new Promise((resolve) => {
    const found = [], start = performance.now();
    new PerformanceObserver((list) => {
        found.push(...list.getEntries().filter((e) => e.startTime >= start).map((e) => e.duration));
        if (found.length >= wanted) resolve(found.slice(0, wanted));
    }).observe({type: "measure"});
    location.hash = hash;
})"""


@click.command(context_settings={"show_default": True})
@click.option("--tasks", type=click.IntRange(2, 1_000_000), default=32_768, help="In the array.")
@click.option("--rounds", type=click.IntRange(1, 100), default=5, help="Samples of each figure.")
def benchmark(tasks: int, rounds: int) -> Report:
    """The dashboard's map of an array of 32,768 tasks, in Chromium."""
    report, samples = Report(), []
    with private_cluster() as cluster, chromium() as browser:
        job_id = cluster.submit(f"--array=0-{tasks - 1}", "--hold", "--image=host", "--wrap=true")
        # States that change from task to task are the hardest to send.
        half = IndexSet(random.Random(0).sample(range(tasks), tasks // 2))
        with Connection(cluster.home.url) as controller:
            controller.call(api.STEER, api.Steering(action="cancel", ids=(f"{job_id}_[{half}]",)))
        page = browser.new_page()
        page.goto(cluster.run("dsec", "dashboard").strip())
        for _ in range(rounds):
            page.evaluate(UPDATES, ["#/nodes", 1])
            samples.append(page.evaluate(UPDATES, [f"#/jobs/{job_id}", 2]))
            if f"{tasks // 2:,}" not in page.inner_text(".summary"):
                raise click.ClickException("the page did not show the array")
    report.add("Opening the job's page", "ms", (first for first, _ in samples))
    report.add("Each update after that", "ms", (later for _, later in samples))
    report.notes.append(f"Of {tasks:,} tasks, a random half are cancelled and the rest are held.")
    return report
