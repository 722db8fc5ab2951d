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
from tests.support.databases import shared_server

CONFIG = """
[controller]
listen = "127.0.0.1:6817"
tls_on_loopback = true
[registry]
allowed = []
"""
CHECKS = "not_a_server_error,ignored_auth,response_schema_conformance,content_type_conformance"
HOOKS = Path(__file__).parents[1] / "support" / "fuzzing.py"
FUZZ = f"""
dsecctld &
until dinfo >/dev/null 2>&1; do kill -0 $! || exit; sleep 0.1; done
{sys.executable} -m schemathesis.cli run https://127.0.0.1:6817/v1/openapi.json \
    --header "Authorization: Bearer $(cat "$DSEC_HOME/token")" --checks {CHECKS} \
    --phases coverage,fuzzing --max-examples ${{DSEC_FUZZ_EXAMPLES:-100}} \
    --seed ${{DSEC_FUZZ_SEED:-1}} --no-shrink --continue-on-failure --suppress-health-check all \
    --tls-verify "$DSEC_HOME/ca.pem" --generation-database none --request-timeout 60 \
    --no-color || exit
echo "Jobs: $(dacct --json | grep -o '"job_id": *[0-9]*' | sort -u | wc -l)"
"""


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("engine", ["sqlite", "postgresql"])
def test_no_request_gets_a_server_error_or_an_answer_without_credentials(new_cluster, engine):
    need_programs({"bwrap": "bubblewrap"})
    need_module("schemathesis", "schemathesis==4.32.5")
    database = "[database]\n"
    if engine == "postgresql":  # By its Unix socket, which the enclosure reaches too.
        server = shared_server()
        place = f"host={server.log.parent}/run&port={server.port}"
        database += f'url = "postgresql://postgres@/{server.new_database()}?{place}"\n'
    cluster = new_cluster(config=database)
    cluster.write("tools/bin/tool", "#!/bin/sh\n")
    cluster.run("dproject create lab && dimage pack tools tools")
    cluster.finish("--image host --collect '*.txt' --wrap 'echo 1 | tee a.txt $DSEC_RESULT'")
    cluster.wait(cluster.submit("--image host -a 0-1 --wrap false"))
    cluster.submit("--image host -a 0-3 --hold --wrap true")
    cluster.down()
    cluster.home.config.write_text(CONFIG + database)

    variables = {name: value for name, value in os.environ.items() if "DSEC_FUZZ_" in name}
    variables["SCHEMATHESIS_HOOKS"] = str(HOOKS)
    done = cluster.run([*ENCLOSURE, "bash", "-c", FUZZ], env=variables, timeout_s=1500, check=False)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    selected, total = re.search(r"Selected: (\d+)/(\d+)", done.stdout).groups()
    assert selected == total == re.search(r"Tested: (\d+)", done.stdout)[1]
    # Many got past every check, and into the queue.
    assert int(re.search(r"Jobs: (\d+)", done.stdout)[1]) > 20
