"""Types the README and the tutorial into a terminal, block by block.

An `sh` or `python` block must succeed. In a `console` block each command must also print what
stands below it, where `...` is any text.
"""

import re

import pytest

from tests.docs.pages import ROOT, tokens_of

# The install under test stands in for these. CI is `scripts/test`, and test_demo.py has the demo.
INSTALLING = re.compile(r"^(scripts/demo|scripts/test|\. \.venv/bin/activate)( +#.*)?$", re.M)
# True of a clone in /opt or /usr, which the host image shows.
DATA_IS_VISIBLE = re.compile(r"Warning: a completion can read /(opt|usr)/.*\n")


def follow(page, terminal):
    """Returns what each block printed."""
    (terminal.folder / "examples").symlink_to(ROOT / "examples")
    blocks = [token for token in tokens_of(ROOT / page) if token.type == "fence"]
    return [READERS[block.info](block.content, terminal) for block in blocks]


def run_script(text, terminal):
    return terminal.output(["bash", "-e", "-c", INSTALLING.sub("", text)])


def run_program(text, terminal):
    return terminal.output(["python", "-c", text])


def run_session(text, terminal):
    printed = ""
    for step in re.split(r"^\$ ", text, flags=re.M)[1:]:
        command, _, shown = step.partition("\n")
        output = DATA_IS_VISIBLE.sub("", terminal.output(f"exec 2>&1; {command}"))
        pattern = ".*".join(map(re.escape, shown.split("...")))
        assert re.fullmatch(pattern, output, re.DOTALL), f"$ {command}\n{output}"
        printed += output
    return printed


READERS = {"sh": run_script, "python": run_program, "console": run_session}


def test_the_readme_runs_as_written(new_cluster):
    cluster = new_cluster(start=False)
    _, commands, program = follow("README.md", cluster)
    assert re.search(r"^100 +100 +0\.5 +0$", commands, re.M), commands
    assert (cluster.folder / "dsec-2.out").read_text() == "done\n"
    assert sorted(int(line.split()[1]) for line in program.splitlines()) == [
        index**2 for index in range(10)
    ]


@pytest.mark.slow_but("own user")
@pytest.mark.parametrize("who", ["own user", "ordinary user"])
def test_the_tutorial_runs_as_written(request, new_cluster, who):
    user = request.getfixturevalue("ordinary_user") if who == "ordinary user" else None
    cluster = new_cluster(user=user, start=False)
    *_, program, _ = follow("docs/tutorial.md", cluster)
    assert program.startswith("copied")
    assert cluster.pid("dsecctld") is None
