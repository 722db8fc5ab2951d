"""Inspect AI and mini-swe-agent, each as its users install it."""

import pytest

from tests.support.clients import run_checks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_inspects_own_self_check_passes_whole_and_its_evals_run(cluster):
    verdict = run_checks(cluster, "inspect-ai==0.3.298", "check_inspect.py")
    assert verdict.startswith("55 passed"), verdict  # 50 are the self check.
    assert cluster.json("dq --json") == []


def test_mini_swe_agent_finishes_a_scripted_task(cluster):
    quiet = {"MSWEA_SILENT_STARTUP": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    verdict = run_checks(cluster, "mini-swe-agent==2.4.6", "check_mini_swe_agent.py", **quiet)
    assert verdict.startswith("4 passed"), verdict
    assert cluster.json("dq --json") == []
