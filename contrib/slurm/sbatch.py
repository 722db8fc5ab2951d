"""`sbatch`: dsub, with Slurm's reach, file names and environment variables."""

import os

import click
from msgspec.structs import replace

from dsec import api
from dsec.commands import dsub
from dsec.commands.entry import command
from dsec.commands.submit_flags import submit_flags
from dsec.contrib.slurm.program import like_slurm
from dsec.contrib.slurm.reach import widened
from dsec.contrib.slurm.records import COMMAND_LABEL
from libdsec.submission.build import Prepared
from libdsec.submission.options import FLAGS
from libdsec.transport.blocking import Connection

# By what follows SBATCH_. They outrank a script's directives, and flags outrank them.
_VARIABLES = {
    "ACCOUNT": "account",
    "ARRAY_INX": "array",
    "CONSTRAINT": "constraint",
    "ERROR": "error",
    "EXPORT": "export",
    "GPUS": "gpus",
    "GPUS_PER_NODE": "gpus_per_node",
    "GPUS_PER_TASK": "gpus_per_task",
    "GRES": "gres",
    "JOB_NAME": "job_name",
    "MEM_PER_CPU": "mem_per_cpu",
    "MEM_PER_NODE": "mem",
    "OPEN_MODE": "open_mode",
    "OUTPUT": "output",
    "PARTITION": "partition",
    "QOS": "qos",
    "SIGNAL": "signal",
    "TIMELIMIT": "time",
}
_MAX_LABEL_LENGTH = 1024


@like_slurm(usage_status=255)
@submit_flags(FLAGS)
@command("sbatch")
@click.argument("script", required=False)
@click.argument("args", nargs=-1)
def main(script: str | None, args: tuple[str, ...], **options: object) -> int:
    """Submit SCRIPT to DSec. It runs as you, can write your home folder, and has the network.

    \b
    Examples:
      sbatch -c 4 --time 30 train.sh
      sbatch --array 0-99 --wrap 'echo $SLURM_ARRAY_TASK_ID'
    """

    def adapt(connection: Connection, prepared: Prepared) -> api.Submission:
        spec, chosen = prepared.submission.spec, prepared.chosen
        if spec.output and "output" not in chosen:
            folder, _, name = spec.output.rpartition("/")
            spec = replace(spec, output=f"{folder}/{name.replace('dsec-', 'slurm-', 1)}")
        if script and os.path.isfile(script):
            path = os.fsencode(os.path.abspath(script)).decode(errors="replace")
            spec = replace(spec, labels={COMMAND_LABEL: path[:_MAX_LABEL_LENGTH]} | spec.labels)
        spec = widened(connection, spec, chose_network="network" in chosen)
        return replace(prepared.submission, spec=spec)

    return dsub.submit(script, args, _with_variables(options), adapt)


def _with_variables(options: dict[str, object]) -> dict[str, object]:
    given = {key for key, value in options.items() if value is not None}
    if given & {"mem", "mem_per_cpu"}:
        given |= {"mem", "mem_per_cpu"}
    return options | {
        key: value
        for name, key in _VARIABLES.items()
        if key not in given and (value := os.environ.get(f"SBATCH_{name}"))
    }
