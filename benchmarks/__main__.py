"""Finds the benchmarks, runs the one that is named, and prints its report."""

import importlib
import json
import pkgutil
import signal
import sys

import click

import benchmarks
from benchmarks.harness.report import Report
from dsec.errors import DSecError


def find_benchmarks() -> dict[str, click.Command]:
    modules = {
        module.name.replace("_", "-"): importlib.import_module(f"benchmarks.{module.name}")
        for module in pkgutil.iter_modules(benchmarks.__path__)
        if not module.name.startswith("_")
    }
    return {name: each.benchmark for name, each in modules.items() if hasattr(each, "benchmark")}


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.option("--json", "as_json", is_flag=True)
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def main(as_json: bool, words: tuple[str, ...]) -> None:
    commands = find_benchmarks()
    if not words or words[0] in ("-h", "--help"):
        summaries = {name: command.get_short_help_str(90) for name, command in commands.items()}
        lines = [f"{name:11}{summary}" for name, summary in summaries.items()]
        click.echo(json.dumps(summaries) if as_json else "\n".join(lines))
        click.echo("\nRun one with: scripts/bench NAME [--json] [--help]", err=True)
        return
    name, *options = words
    if name not in commands:
        raise click.ClickException(f"no benchmark {name!r}; there are {', '.join(commands)}")
    # As an exception, so that the clusters are stopped.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with commands[name].make_context(f"scripts/bench {name}", options) as context:
        try:
            report: Report = commands[name].invoke(context)
        except DSecError as error:
            raise click.ClickException(str(error)) from None
    click.echo(report.as_json(name, context.params) if as_json else report.as_text())


if __name__ == "__main__":
    main(prog_name="scripts/bench")
