import logging

import pytest

from tests.dsecctld.rig import Rig


@pytest.fixture
async def new_rig(request, tmp_path, caplog):
    """Starts a controller: in this process, which is quick, or as a process that can be killed."""
    rigs = []

    async def make(config="", as_process=False):
        if request.node.get_closest_marker("sqlite"):
            config += "\n[database]\n"
        rigs.append(Rig(tmp_path / f"home{len(rigs)}", config, as_process))
        await rigs[-1].start()
        return rigs[-1]

    yield make
    for rig in rigs:
        await rig.close()
        assert not any("Traceback" in log.read_text() for log in rig.home.logs.iterdir())
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


@pytest.fixture
async def rig(new_rig):
    return await new_rig()
