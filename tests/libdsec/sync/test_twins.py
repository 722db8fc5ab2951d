import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import libdsec
from libdsec import sync
from scripts import generate_sync

PROGRAM = """
from typing import assert_type

import libdsec
from libdsec import sync

args = libdsec.DSecContainerRunArgs(memory_limit_mb=512)

with sync.DSecClient() as client, client.run_container(args) as sandbox:
    assert_type(sandbox.run_shell("true").stdout, str)
    assert_type(next(sandbox.start("true").stdout), bytes)
    assert_type(next(client.run_containers(args, 2)), sync.Sandbox)
    assert_type(client.submit(wrap="true").wait(), sync.Progress)
    client.stop(client.list_sandboxes())
    sandbox.run_shell(5)  # type: ignore[arg-type]

async def main(client: libdsec.DSecClient) -> None:
    async for sandbox in client.run_containers(args, 2):
        assert_type(await sandbox.read_file("x"), bytes)
    libdsec.Sandbx  # type: ignore[attr-defined]
"""


def public(kind):
    return {name for name in vars(kind) if not name.startswith("_")}


def test_the_twins_are_current():
    assert generate_sync.TARGET.read_text() == generate_sync.generate(), "run generate_sync.py"


@pytest.mark.parametrize("name", libdsec.__all__)
def test_each_name_has_a_twin_that_needs_no_await(name):
    twin = getattr(sync, name)
    assert name in sync.__all__
    assert public(twin) == public(getattr(libdsec, name))
    for member in vars(twin).values():
        assert not inspect.iscoroutinefunction(member)
        assert not inspect.isasyncgenfunction(member)


def test_a_users_program_is_type_checked(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", str(program)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
