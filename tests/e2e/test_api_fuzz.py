"""schemathesis against the description that a real controller serves.

The controller has no node meanwhile, so no job runs, and a network with loopback alone.
DSEC_FUZZ_SEED and DSEC_FUZZ_EXAMPLES change the run.
"""

import os
import re
import sys
from pathlib import Path

import pytest

from benchmarks.harness.packages import need_module, need_programs
from benchmarks.peers.enclosure import ENCLOSURE

CONFIG = '[controller]\nlisten = "127.0.0.1:6817"\n[registry]\nallowed = []\n'
CHECKS = "not_a_server_error,ignored_auth,response_schema_conformance,content_type_conformance"
HOOKS = Path(__file__).parents[1] / "support" / "fuzzing.py"
FUZZ = f"""
dsecctld &
until dinfo >/dev/null 2>&1; do kill -0 $! || exit; sleep 0.1; done
{sys.executable} -m schemathesis.cli run http://127.0.0.1:6817/v1/openapi.json \
    --header "Authorization: Bearer $(cat "$DSEC_HOME/token")" --checks {CHECKS} \
    --phases coverage,fuzzing --max-examples ${{DSEC_FUZZ_EXAMPLES:-100}} \
    --seed ${{DSEC_FUZZ_SEED:-1}} --no-shrink --continue-on-failure --suppress-health-check all \
    --generation-database none --request-timeout 60 --no-color
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_no_request_gets_a_server_error_or_an_answer_without_credentials(new_cluster):
    need_programs({"bwrap": "bubblewrap"})
    need_module("schemathesis", "schemathesis==4.32.5")
    cluster = new_cluster()
    cluster.write("tools/bin/tool", "#!/bin/sh\n")
    cluster.run("dproject create lab && dimage pack tools tools")
    cluster.finish("--image host --collect '*.txt' --wrap 'echo 1 | tee a.txt $DSEC_RESULT'")
    cluster.wait(cluster.submit("--image host -a 0-1 --wrap false"))
    cluster.submit("--image host -a 0-3 --hold --wrap true")
    cluster.down()
    cluster.home.config.write_text(CONFIG)

    variables = {name: value for name, value in os.environ.items() if "DSEC_FUZZ_" in name}
    variables["SCHEMATHESIS_HOOKS"] = str(HOOKS)
    done = cluster.run([*ENCLOSURE, "bash", "-c", FUZZ], env=variables, timeout_s=1500, check=False)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    selected, total = re.search(r"Selected: (\d+)/(\d+)", done.stdout).groups()
    assert selected == total == re.search(r"Tested: (\d+)", done.stdout)[1]
