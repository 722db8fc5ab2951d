import subprocess
import sys

import pytest

import libdsec
from dsec.errors import DSecError

ERRORS = {kind.__name__ for kind in DSecError.__subclasses__() if kind.__module__ == "dsec.errors"}


def test_the_public_names_are_these():
    errors = {"DSecError", "SandboxOSError", "StartTimeout"}
    jobs = {"DSecClient", "Job", "LocalCluster", "Progress", "State", "TaskInfo"}
    sandboxes = {"DSecContainerRunArgs", "DSecFnCallArgs", "Process", "Sandbox", "Shell"}
    answers = {"CommandResult", "HistoryEntry", "HttpResponse", "ScheduleInfo", "Snapshot"}
    answers |= {"Denials"}
    sandboxes |= {"DSecMicroVMRunArgs", "DSecVMRunArgs", "Forward"}
    assert set(libdsec.__all__) == ERRORS - {"Overloaded"} | errors | jobs | sandboxes | answers


def test_importing_the_package_loads_nothing():
    code = "import sys, libdsec; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"asyncio", "aiohttp", "msgspec", "libdsec.client"}


@pytest.mark.parametrize("name", libdsec.__all__)
def test_each_public_name_loads(name):
    assert getattr(libdsec, name).__name__ == name


def test_a_misspelt_name_is_an_attribute_error():
    assert not hasattr(libdsec, "DsecClient")


@pytest.mark.parametrize(
    "command", ["dq", "dacct", "dcancel", "dinfo", "dlog", "dcp", "dctl", "dimage", "dsnap"]
)
def test_a_command_starts_without_the_slow_imports(command):
    code = f"import sys, dsec.commands.{command}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "libdsec.transport.blocking" in loaded
    assert not loaded & {"asyncio", "aiohttp", "sqlalchemy", "tabulate"}
