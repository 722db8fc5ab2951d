"""Every command and subcommand that is installed has an example, and completes."""

import re
import shlex

import click
import pytest

from benchmarks.harness.packages import need_programs
from dsec.commands.candidates import candidates, programs

# Each prints what Tab offers for the line in $1. zsh completes only at a terminal.
SHELLS = {
    "bash": """eval "$(dsec completion bash --slurm)"
        read -ra COMP_WORDS <<<"${1/=/ = }"; [[ $1 = *' ' ]] && COMP_WORDS+=('')
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        $(complete -p "${COMP_WORDS[0]}" | cut -d' ' -f5); echo "${COMPREPLY[@]}" """,
    "fish": "dsec completion fish --slurm | source; complete -C $argv[2]",
    "zsh": """zmodload zsh/zpty; zpty shell zsh -f -i
        zpty -w shell 'autoload compinit; compinit -u -D; eval "$(dsec completion zsh --slurm)"'
        zpty -w shell "$1"$'\\t\\C-a'"echo 'TAB'BED "
        zpty -r shell seen '*TABBED*'$'\\n'; print -r -- "${seen##*TABBED}" """,
}


def walk(command, path):
    yield path, command
    for name, below in getattr(command, "commands", {}).items():
        yield from walk(below, (*path, name))


@pytest.fixture(scope="module")
def commands():
    return {
        path: command
        for name, point in programs().items()
        for path, command in walk(point.load(), (name,))
    }


def flags_of(command):
    options = [each for each in command.params if isinstance(each, click.Option)]
    return {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}


def test_every_help_has_an_example_of_its_command_with_flags_that_it_takes(commands):
    assert {("dsub",), ("dproject", "token", "create"), ("sbatch",)} <= commands.keys()
    faults = []
    for path, command in commands.items():
        examples = re.split("Examples?:", command.get_help(click.Context(command)))[1:]
        lines = re.split("\n\n", examples[0])[0] if examples else ""
        uses = re.findall(rf"\b{' '.join(path)}\b(?: (.*))?", lines)
        if not (uses or (command.hidden and examples)):
            faults.append(f"{' '.join(path)} has no example")
        for use in () if isinstance(command, click.Group) else uses:
            words = shlex.split(re.split(r' -- |[|>]|\)"| \\$', use)[0])
            known = flags_of(command)
            long = [word.partition("=")[0] for word in words if word.startswith("--")]
            faults += [f"{' '.join(path)} has no {flag}" for flag in long if flag not in known]
    assert not faults


def test_every_subcommand_and_flag_completes(commands):
    for (name, *words), command in commands.items():
        if words and not command.hidden:
            assert words[-1] in candidates(commands[name,], [*words[:-1], words[-1][:2]])
        shown = {flag for flag, option in flags_of(command).items() if not option.hidden}
        assert shown | {"--help"} <= candidates(commands[name,], [*words, "-"]).keys()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("dq -t PD,ru", ["PD,running"]),
        ("dq --states=RU", ["--states=RUNNING"]),
        ("dq --states = RU", ["RUNNING"]),
        ("dsub -J up --latency-class ", ["be", "ls"]),
        ("dsub job.sh --", []),
        ("dexec 12 -- ls --", []),
    ],
)
def test_a_value_completes_and_what_is_the_scripts_does_not(commands, line, offered):
    name, *words = line.split(" ")
    assert list(candidates(commands[name,], words)) == offered


@pytest.mark.slow_but("bash")
@pytest.mark.parametrize("shell", SHELLS)
def test_a_real_shell_completes_commands_flags_and_the_clusters_names(cluster, shell):
    need_programs({shell: shell})
    home = {"HOME": str(cluster.folder)}
    job = cluster.submit("--hold -J '$(touch run): x' --wrap true")
    for line, word in {
        "dproject token cr": "create",
        "squeue --nohe": "--noheader",
        "dsub --qos=hi": "high",
        "dlog ": str(job),
    }.items():
        printed = cluster.output([shell, "-c", SHELLS[shell], shell, line], env=home)
        assert word in re.split(r"[\s=]+", printed)
    assert not (cluster.folder / "run").exists()
