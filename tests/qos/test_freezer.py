"""The freezer of cgroup v2, which needs no controller, and so works on hybrid hosts too."""

import os
import subprocess
from contextlib import closing

import pytest

from dsec.backends.agent.launcher import Launcher
from dsec.machine import own_cgroups
from dsec.plan import Plan
from dsec.qos.freezer import freeze_for_the_rest
from tests.support.waiting import wait_until

pytestmark = pytest.mark.kernel


@pytest.fixture
def cgroup():
    own = own_cgroups().get("")
    if not own or os.geteuid():
        pytest.skip("this takes cgroup v2 and CAP_SYS_ADMIN")
    (folder := own / f"dsec-test-{os.getpid()}").mkdir()
    with subprocess.Popen(["sleep", "1000"]) as process:
        (folder / "cgroup.procs").write_text(str(process.pid))
        yield folder
        process.kill()
    folder.rmdir()


async def test_a_plan_that_fails_while_all_is_frozen_still_thaws(cgroup):
    plan = Plan()
    freeze_for_the_rest(plan, cgroup, version=2)
    plan.await_text(f"{cgroup}/cgroup.events", "frozen 1", patience_ms=1)
    plan.chdir("/nowhere")
    with closing(Launcher(None)) as launcher, pytest.raises(FileNotFoundError, match="nowhere"):
        await launcher.run(plan)
    wait_until(lambda: "frozen 0" in (cgroup / "cgroup.events").read_text())
