"""Asks Slurm how the nodes' jobs stand: whether they wait, near their time limit, or are gone."""

import asyncio
import logging
import time

from dsec.dsecctld.burst import life, slurm
from dsec.dsecctld.burst.launches import Launch
from dsec.dsecctld.controller import Controller
from dsec.hooks import HookFailed

log = logging.getLogger(__name__)


async def follow_slurm(ctl: Controller, interval_s: float) -> None:
    failure = ""
    while True:
        await asyncio.sleep(interval_s)
        # Chosen before the question, so that none is taken for gone that had yet to be submitted.
        launches = [e for e in ctl.bursts.launches.values() if e.pool.is_slurm and e.is_started]
        try:
            jobs = await slurm.jobs_of(launches) if launches else {}
        except HookFailed as error:
            if str(error) != failure:
                log.warning("can't ask Slurm about its jobs: %s", error)
            failure = str(error)
            continue
        failure = ""
        for launch in launches:
            if not launch.over.is_set():
                await _follow(ctl, launch, jobs.get(launch.id))


async def _follow(ctl: Controller, launch: Launch, job: slurm.SlurmJob | None) -> None:
    if job is None:
        # Slurm's list may be another cluster's, if the flags chose one. The link can't be wrong.
        if ctl.cluster.nodes[launch.node].connected:
            return
        if launch.has_joined:
            launch.end("its Slurm job has ended")
        else:
            words = await slurm.last_words(launch)
            life.fail(ctl, launch, f"its Slurm job ended{words and ': '}{words}")
    elif job.is_running:
        if job.limit_s and job.left_s <= min(launch.pool.drain_before_s, job.limit_s / 2):
            launch.is_expiring = True
        if not launch.has_joined:
            ctl.peers[launch.node].burst_note = "starting"
    elif not launch.has_joined:
        launch.heard_at = time.monotonic()
        ctl.peers[launch.node].burst_note = f"starting: it waits in Slurm's queue ({job.reason})"
