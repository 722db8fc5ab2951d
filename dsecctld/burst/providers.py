"""Starts and stops the machine or the job behind a node. Stopping twice does no harm."""

from dsec.dsecctld.burst import slurm
from dsec.dsecctld.burst.launches import Launch
from dsec.hooks import run_hook


async def start(launch: Launch, script: bytes) -> None:
    pool = launch.pool
    if pool.is_slurm:
        await slurm.submit(launch, script)
    else:
        await run_hook(pool.start, _variables(launch), pool.start_timeout_s, script)


async def stop(launch: Launch) -> None:
    pool = launch.pool
    if pool.is_slurm:
        await slurm.cancel(launch)
    else:
        await run_hook(pool.stop, _variables(launch), pool.start_timeout_s)


def _variables(launch: Launch) -> dict[str, str]:
    return {
        "DSEC_NODE_NAME": launch.node,
        "DSEC_LAUNCH_ID": launch.id,
        "DSEC_POOL": launch.pool_name,
    }
