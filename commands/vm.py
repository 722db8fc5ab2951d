"""`dsec vm`: what virtual machines need ahead of time."""

from importlib.resources import files

import click

from dsec import guest_kernel
from dsec.commands.display import inert
from dsec.commands.worker import worker_command
from dsec.config import load_config
from dsec.errors import Unsupported
from dsec.home import own_home


@click.group("vm")
def vm_command() -> None:
    """Prepare for microVMs and full VMs, and run worker VMs.

    \b
    Example:
      dsec vm kernel
    """


vm_command.add_command(worker_command)


@vm_command.command("kernel")
@click.option("--again", is_flag=True, help="Fetch the newest, even if there is one.")
def kernel_command(again: bool) -> None:
    """Prepare the microVMs' kernel on this host, as the first microVM would.

    A node that has booted one keeps its kernel until its daemon restarts.

    \b
    Example:
      dsec vm kernel --again
    """
    kernel = guest_kernel.prepare(load_config(own_home().config).vm, again)
    click.echo(f"The guest kernel is in {inert(str(kernel.folder))}")


@vm_command.command("agent")
def agent_command() -> None:
    """Print the path of the agent, to copy onto a full VM's disk.

    \b
    Example:
      virt-copy-in -a desktop.qcow2 "$(dsec vm agent)" /usr/local/sbin
    """
    if not (agent := files("dsec") / "backends/agent/dsec-agent").is_file():
        raise Unsupported("this install has no agent; install a C compiler, then DSec again")
    click.echo(str(agent))
