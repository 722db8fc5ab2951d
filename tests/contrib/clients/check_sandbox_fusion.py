"""Run by `test_sandbox_fusion.py`, where SandboxFusion's client is installed."""

import base64

import pytest
from sandbox_fusion import (
    RunCodeRequest,
    SummaryMapping,
    run_code,
    run_code_async,
    summary_run_code_result,
)

VERDICTS = SummaryMapping(
    Success="passed", CompileFailed="uncompilable", RunFailed="failed", RunTimeout="slow"
)
DOUBLE = '#include <cstdio>\nint main() { int n; scanf("%d", &n); printf("%d\\n", 2 * n); }'


@pytest.mark.parametrize(
    ("language", "code", "verdict", "said"),
    [
        ("python", "print(2 * int(input()))", "passed", "42\n"),
        ("python", "assert 1 == 2, 'wrong'", "failed", "AssertionError: wrong"),
        ("python", "print('begun', flush=True); import time; time.sleep(100)", "slow", "begun"),
        ("python", "def", "failed", "SyntaxError"),
        ("cpp", DOUBLE, "passed", "42\n"),
        ("cpp", "int main() { return missing; }", "uncompilable", "missing"),
        ("bash", "echo no >&2; exit 4", "failed", "no"),
    ],
)
def test_the_verdict_is_right(language, code, verdict, said):
    request = RunCodeRequest(code=code, language=language, stdin="21", run_timeout=3)
    reply = run_code(request, max_attempts=1)
    assert summary_run_code_result(reply, VERDICTS) == verdict
    assert reply.status == ("Success" if verdict == "passed" else "Failed")
    last = reply.run_result or reply.compile_result
    assert said in last.stdout + last.stderr


async def test_the_async_client_sends_files():
    files = {"data/a.bin": base64.b64encode(b"\xff\0").decode()}
    code = "print(open('data/a.bin', 'rb').read().hex())"
    reply = await run_code_async(RunCodeRequest(code=code, language="python", files=files))
    assert reply.run_result.stdout == "ff00\n"


def test_a_refusal_is_an_error_and_no_verdict():
    with pytest.raises(Exception, match="no language 'lean'"):
        run_code(RunCodeRequest(code="", language="lean"), max_attempts=1)
