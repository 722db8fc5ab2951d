import os

import pytest

from dsec.backends.agent.channel import AgentLost
from dsec.backends.agent.launcher import Launcher
from dsec.plan import Plan


@pytest.mark.skipif(os.geteuid() != 0, reason="needs CAP_SYS_ADMIN")
async def test_a_start_on_a_launcher_that_another_found_dead_is_the_platforms_failure(tmp_path):
    (launcher := Launcher(None)).close()
    with pytest.raises(AgentLost, match="launcher has died"):
        await launcher.launch(str(tmp_path / "agent.sock"), Plan())
