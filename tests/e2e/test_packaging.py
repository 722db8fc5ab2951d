"""A wheel and a git URL, installed far from the clone, are the whole product."""

import importlib.util
import json
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.support.accounts import current_account

ROOT = Path(__file__).parents[2]
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
INSTALLED_FILES = """
import importlib.metadata, json
print(json.dumps([str(file) for file in importlib.metadata.files("dsec-cluster")]))
"""
THREE_RIGHT_AND_ONE_WRONG = """
from pathlib import Path
import evaluate
rows = evaluate.reference_completions(evaluate.load_problems())[:4]
rows[3]["completion"] = "    return None"
evaluate.write_json_lines(Path("samples.jsonl"), rows)
"""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def run(*command, **arguments):
    done = subprocess.run(command, capture_output=True, text=True, **arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tree as it is now, committed, without what git ignores."""
    folder = tmp_path_factory.mktemp("repository")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-C", folder]
    run(*git, "init", "--quiet")
    run(*git, "--work-tree", ROOT, "add", "--all")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message", "Snapshot")
    run(*git, "reset", "--quiet", "--hard")
    return folder


@pytest.fixture(scope="module")
def distributions(repository, tmp_path_factory):
    """`build` makes the sdist, and then the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, repository, cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def venv(request, tmp_path_factory):
    if request.param == "wheel":
        (source,) = request.getfixturevalue("distributions").glob("*.whl")
    else:
        source = f"git+{request.getfixturevalue('repository').as_uri()}"
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-compile", "--use-pep517", source, cwd=folder)
    return folder


def test_the_sdist_has_each_file_once(distributions):
    (sdist,) = distributions.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"scheduler/__init__.py", "backends/agent/main.c", "backends/agent/build.sh"} <= names
    assert not {"dsec/scheduler", "dsec/backends", "backends/agent/dsec-agent"} & names


def test_every_command_is_installed(venv):
    for name in COMMANDS:
        assert name in run(venv / "bin" / name, "--help", cwd=venv)


def test_only_dsec_and_libdsec_are_installed_and_no_module_is_left_out(venv, repository):
    files = set(json.loads(run(venv / "bin/python", "-c", INSTALLED_FILES, cwd=venv)))
    packages = {file.split("/")[0] for file in files if ".dist-info/" not in file} - {".."}
    assert packages == {"dsec", "libdsec"}
    modules = run("find", "-L", "dsec", "libdsec", "-name", "*.py", cwd=repository).split()
    assert {file for file in files if file.endswith(".py")} == set(modules)
    assert {"dsec/py.typed", "libdsec/py.typed", "dsec/backends/agent/dsec-agent"} <= files


def test_the_install_runs_the_example_sweep(venv, new_cluster):
    cluster = new_cluster(user=current_account()._replace(commands=venv / "bin"), start=False)
    (problems,) = importlib.util.find_spec("human_eval").submodule_search_locations
    cluster.run(["cp", "-r", *(ROOT / "examples/humaneval").glob("*.py"), problems, "."])
    # A trainer's own module must not take the place of one of DSec's.
    cluster.write("scheduler.py", "raise SystemExit('not this one')")
    cluster.run(["python", "-c", THREE_RIGHT_AND_ONE_WRONG])

    cluster.up()

    assert cluster.output('"$(dsec slurm-path)/srun" echo ran') == "ran\n"
    with urlopen(cluster.output("dsec dashboard").strip()) as page:
        assert b"static/main.js" in page.read()
    assert str(venv) in Path(f"/proc/{cluster.pid('node1')}/cmdline").read_text()
    assert "3 of 4 completions passed" in cluster.output(
        "python evaluate.py samples.jsonl --time 5"
    )
