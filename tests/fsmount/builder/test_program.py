import random
import subprocess
import sys

import msgspec
import pytest

from dsec.fsmount.build.requests import Done, Failed, Reply
from dsec.stacks import FromArchive
from dsec.store.claims import lift_notices
from dsec.store.keys import CHUNKS, LAYERS, digest_in
from tests.support.oci import Blobs, member, tar
from tests.support.stores import whole_image
from tests.support.trees import contents

# Runs the rest of its arguments, and is killed as it is about to rename or delete the nth time.
KILLED_AT = """
import itertools, os, signal, sys
steps = itertools.count(1)
def count(event, _):
    if event in ("os.rename", "os.remove") and next(steps) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(count)
exec(sys.argv[2])
"""
FILES = {name: random.Random(name).randbytes(900_000) for name in "ab"}


@pytest.fixture
def source(builder):
    blobs = Blobs()
    blobs.image(*(tar(member(name, data)) for name, data in FILES.items()))
    return FromArchive(upload=builder.upload(blobs.archive()))


def run_program(builder, work):
    request = msgspec.json.encode(builder.request(work))
    argv = [sys.executable, "-m", "dsec.fsmount.build"]
    done = subprocess.run(argv, input=request, capture_output=True)
    assert done.stderr == b""
    return done.returncode, msgspec.json.Decoder(Reply).decode_lines(done.stdout)


def was_killed(step, code, stdin=b""):
    status = subprocess.run([sys.executable, "-c", KILLED_AT, str(step), code], input=stdin)
    assert status.returncode in (0, -9)
    return status.returncode == -9


def assert_every_layer_is_whole(store):
    for layer in filter(None, (digest_in(listed.key) for listed in store.objects.scan(LAYERS))):
        image = whole_image(store, layer)
        assert any(data in image for data in FILES.values())


def test_the_program_reports_progress_and_then_its_result(builder, source):
    status, (*progress, done) = run_program(builder, source)
    assert (status, type(done)) == (0, Done)
    assert contents(builder.tree(done.stack)) == FILES
    shares = [each.done_bytes / each.total_bytes for each in progress]
    assert shares == sorted(shares)
    assert shares[0] == 0 < 0.9 < shares[-1] <= 1


def test_the_program_says_whose_fault_a_failure_is(builder, source):
    status, (*_, failed) = run_program(builder, FromArchive(upload=builder.upload(tar("../a"))))
    assert (status, type(failed), failed.lasting) == (1, Failed, True)
    builder.scratch.rmdir()
    _, (*_, failed) = run_program(builder, source)
    assert (failed.code, failed.lasting) == ("storage_failed", False)


def test_a_killed_build_leaves_only_whole_layers(builder, source):
    request = msgspec.json.encode(builder.request(source))
    code = "from dsec.fsmount.build.__main__ import main; main()"
    for step in (1, 3, 5, 7):
        assert was_killed(step, code, request)
        assert_every_layer_is_whole(builder.store)
        assert list(builder.scratch.iterdir()) == []
    assert contents(builder.tree(builder.run(source).stack)) == FILES


@pytest.mark.parametrize("step", [1, 2, 3, 6])
def test_a_killed_sweep_leaves_only_whole_layers(builder, source, step):
    builder.run(source)
    code = f"""
from pathlib import Path
from dsec.store.folder import FolderStore
from dsec.store.sweep import sweep
sweep(FolderStore(Path({str(builder.store.objects.root)!r})), [], [{source.upload!r}], 0)
"""
    assert was_killed(step, code)
    lift_notices(builder.store.objects)
    assert list(builder.store.objects.scan(CHUNKS))
    assert_every_layer_is_whole(builder.store)
    assert contents(builder.tree(builder.run(source).stack)) == FILES
