import os
import signal

import pytest

from dsec.hooks import HookFailed, run_hook
from tests.support.leftovers import is_alive
from tests.support.waiting import scaled, wait_until


async def sh(script, timeout_s=None, **options):
    return await run_hook(["sh", "-c", script], {"WHO": "me"}, timeout_s or scaled(60), **options)


async def test_it_gets_its_variables_and_its_input():
    assert await sh("echo $WHO; cat", stdin=b"text") == "me\ntext"


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("echo fine; echo first >&2; echo last >&2; exit 1", "last"),
        ("head -c 3000000 /dev/zero; printf '\\nbad \\377\\r\\n\\n'; exit 1", "bad \ufffd"),
        ("exit 3", "sh exited with 3"),
        ("kill -9 $$", "sh was killed by signal 9"),
    ],
)
async def test_a_failure_is_told_in_one_line(script, reason):
    with pytest.raises(HookFailed, match=f"^{reason}$"):
        await sh(script)


async def test_a_missing_program_is_a_failure():
    with pytest.raises(HookFailed, match="can't run /no/such: No such file"):
        await run_hook(["/no/such"], {}, 60)


async def test_one_that_hangs_is_killed_with_its_children(tmp_path):
    with pytest.raises(HookFailed, match="sh took more than"):
        await sh(f"sleep 600 & echo $! >{tmp_path}/pid; wait", timeout_s=0.3)
    pids = [text for path in tmp_path.iterdir() if (text := path.read_text().strip())]
    wait_until(lambda: not any(map(is_alive, pids)))


async def test_what_a_good_one_leaves_in_the_background_is_not_waited_for():
    pid = int(await sh("sleep 600 & echo $!"))
    assert is_alive(pid)
    os.kill(pid, signal.SIGKILL)
