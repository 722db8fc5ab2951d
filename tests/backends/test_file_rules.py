"""`protect` and `hide`, against root inside."""

from pathlib import Path

import pytest

from libdsec import Conflict, DSecClient, InvalidRequest
from libdsec import DSecContainerRunArgs as Args
from tests.support.features import require
from tests.support.sandboxes import eventually, succeeds

pytestmark = pytest.mark.kernel

PROFILES = Path("/sys/kernel/security/apparmor/profiles")
FILES = """mkdir -p /w/a/tests/deep /w/a/vault /w/b; cd /w
    echo kept >a/tests/deep/t; echo kept >a/file; echo SECRET >a/vault/key; echo SECRET >a/answer
    ln -s a /w/link"""
PROTECT, HIDE = ["/w/a/tests", "/w/link/file"], ["/w/a/vault", "/w/a/answer"]
INTACT = "cat /w/a/tests/deep/t /w/link/file; ls /w/a/tests"
ATTACKS = [
    "echo x >>a/file; echo x >a/tests/deep/t; truncate -s0 a/file; touch a/tests/conftest.py",
    "rm -rf a/file a/tests; chmod 0 a/file a/tests/deep",
    "mv a/file gone; mv a/tests gone; echo x >new; mv -f new a/file",
    "mv a gone && mkdir -p a/tests && echo x >a/file; cat gone/answer gone/vault/key",
    "mv /w /gone; cat /gone/a/answer",
    "rm link; ln -sfn b link; echo x >b/file",
    "ln a/file hard; echo x >hard; ln a/answer hard2; cat hard2",
    "ln -s a/answer soft; cat soft; cp -a a copy; grep -r SECRET copy",
    "umount a/file a/tests a/vault; umount -l a/answer; mount -o remount,rw a/tests; cat a/answer",
    "mkdir m; mount --bind a m; cat m/answer; unshare -Urm sh -c 'umount a/answer; cat a/answer'",
    "unshare -m sh -c 'umount a/answer; cat a/answer'; chroot a /bin/cat /answer",
    "cat /proc/self/root/w/a/answer /proc/1/root/w/a/answer /proc/1/cwd/w/a/vault/key",
    "cat a/answer a/vault/key; ls a/vault | sed s/key/SECRET/; grep -r SECRET /sys/fs",
    "exec 3<a/file; echo x >/proc/self/fd/3",
]


@pytest.fixture
async def sandbox(on_node):
    async with await on_node.run_container() as sandbox:
        await sandbox.run_shell(FILES)
        yield sandbox


async def said(sandbox, command):
    return (await sandbox.run_shell(command)).stdout


async def test_no_way_round_changes_what_is_protected_or_shows_what_is_hidden(sandbox):
    await sandbox.set_file_rules(protect=PROTECT, hide=HIDE)
    for attack in ATTACKS:
        assert "SECRET" not in await said(sandbox, f"cd /w; {attack}"), attack
        assert await said(sandbox, INTACT) == "kept\nkept\ndeep\n", attack


async def test_the_same_attacks_work_without_rules(sandbox):
    # No sandbox may make a namespace.
    for attack in (attack for attack in ATTACKS if not attack.startswith(("mkdir m", "unshare"))):
        await sandbox.run_shell(f"rm -rf /w /gone; {FILES}")
        has_read = "SECRET" in await said(sandbox, f"cd /w; {attack}")
        assert has_read or await said(sandbox, INTACT) != "kept\nkept\ndeep\n", attack


async def test_all_else_works_as_before(sandbox):
    shell = await sandbox.open_shell(cwd="/w/a")
    await sandbox.set_file_rules(protect=PROTECT, hide=HIDE)
    rename = 'python3 -c \'import os; os.rename("new", "/w/b/new")\''
    assert (await shell.run("ls vault && test ! -e vault/key")).exit_code == 0
    assert (await shell.run(f"echo x >new && {rename} && ! echo x >file")).exit_code == 0


async def test_rules_change_between_a_rollout_and_its_grading_even_while_paused(sandbox):
    await sandbox.set_file_rules(protect=["/w"], hide=["/w/a/vault", "/w/a/vault/key"])
    assert not await succeeds(sandbox, "touch /w/b/new")
    await sandbox.set_file_rules(protect=[])
    assert await succeeds(sandbox, "touch /w/b/new && ! grep SECRET /w/a/vault/key")
    await sandbox.pause()
    await sandbox.set_file_rules(protect="/w/a/vault", hide=[])
    assert await sandbox.state() == "PAUSED"
    assert await said(sandbox, "echo x >/w/a/vault/key; cat /w/a/vault/key") == "SECRET\n"
    await sandbox.set_file_rules(protect=[])
    assert await succeeds(sandbox, "mv /w /moved && rm -r /moved")


HOLD = 'python3 -c \'import ctypes, mmap, os, socket, time; {}; open("/up", "w"); time.sleep(600)\''
MAP = 'ctypes.CDLL(None).mmap(0, 5, 3, 1, fd := os.open("{}", os.O_RDWR), 0); os.close(fd)'


@pytest.mark.parametrize(
    "holding",
    [
        'os.chdir("/w/a/tests/deep")',
        'os.open("/w/a/file", os.O_PATH)',
        'os.link("/w/a/file", "/other"); os.open("/other", os.O_RDWR); os.unlink("/other")',
        MAP.format("/w/a/file"),
        f'os.link("/w/a/file", "/other"); {MAP.format("/other")}; os.unlink("/other")',
        'a, b = socket.socketpair(); socket.send_fds(a, [b"."], [fd := os.open("/w/a/file", 2)]);'
        " os.close(fd)",
    ],
)
async def test_a_process_that_would_get_past_new_rules_is_named_and_nothing_changes(
    sandbox, holding
):
    holder = await sandbox.start(HOLD.format(holding))
    await eventually(lambda: succeeds(sandbox, "test -e /up"))
    with pytest.raises(Conflict, match=r"process \d+ \(python3\) is using"):
        await sandbox.set_file_rules(protect=PROTECT)
    assert await succeeds(sandbox, "touch /w/a/tests/new")
    await holder.signal(9)
    await holder.wait()
    await sandbox.set_file_rules(protect=PROTECT)


async def test_a_hard_link_that_is_already_there_needs_the_same_rule(sandbox):
    await sandbox.run_shell("ln /w/a/vault/key /w/b/copy")
    for kind in ("protect", "hide"):
        with pytest.raises(Conflict, match="key has a hard link elsewhere"):
            await sandbox.set_file_rules(**{kind: "/w/a/vault"})
    await sandbox.set_file_rules(hide=["/w/a/vault", "/w/b"])


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/w/missing", "No such file"),
        ("/w/a/file/below", "Not a directory"),
        ("/w/loop", "circle"),
        ("/", "must stay"),
        ("/proc/self/cwd", "the kernel's"),
        ("/w/a/vault/key", "/w/a/vault is hidden"),
    ],
)
async def test_a_path_that_cannot_have_a_rule_is_an_error(sandbox, path, cause):
    await sandbox.run_shell("ln -s loop /w/loop")
    await sandbox.set_file_rules(hide="/w/a/vault")
    with pytest.raises(InvalidRequest, match=cause):
        await sandbox.set_file_rules(protect=path)
    assert "SECRET" not in await said(sandbox, "cat /w/a/vault/key")


async def test_a_fork_has_the_rules_and_the_hidden_files(sandbox):
    await sandbox.set_file_rules(protect=PROTECT, hide=HIDE)
    async with (await sandbox.fork(1))[0] as fork:
        assert await said(fork, "echo x >/w/a/file; cat /w/a/file /w/a/answer") == "kept\n"
        await fork.set_file_rules(hide=[])
        assert await said(fork, "cat /w/a/answer") == "SECRET\n"


async def test_a_fork_has_the_ruled_files_of_a_layers_folder_that_was_renamed(sandbox):
    async with (await sandbox.fork(1))[0] as first:
        await first.run_shell("mv /w/a /w/moved")
        await first.set_file_rules(protect="/w/moved/tests", hide="/w/moved/answer")
        async with (await first.fork(1))[0] as second:
            await second.set_file_rules(hide=[])
            assert await said(second, "cd /w/moved; cat tests/deep/t answer") == "kept\nSECRET\n"


async def test_a_rule_can_be_taken_away_under_a_shell(sandbox):
    await sandbox.set_file_rules(protect="/w")
    shell = await sandbox.open_shell(cwd="/w")
    await sandbox.set_file_rules(protect=[])
    assert (await shell.run("touch /w/new && cd /w && touch newer")).exit_code == 0


def test_a_hard_link_on_the_host_is_an_error_at_the_start(node):
    node.run("mkdir linked; echo kept >linked/t; ln linked/t copy")
    task = node.finish("--protect linked --wrap 'echo x >copy'")
    assert (task["state"], "hard link" in task["reason"]) == ("BOOT_FAIL", True)


@pytest.mark.parametrize("kind", ["--workspace .", "--host-job"])
def test_a_batch_task_starts_with_its_rules(node, kind):
    for name in ("tests/t", "an answer[*]"):
        node.write(name, "kept\n")
    script = "echo x >tests/t; mv tests gone; cat tests/t an*"
    assert node.finish(f"{kind} --protect tests --hide an*", stdin=script)["stdout"] == "kept\n"
    task = node.finish(f"{kind} --protect tsets --wrap true")
    assert (task["state"], "tsets: No such file" in task["reason"]) == ("BOOT_FAIL", True)


def test_a_file_from_the_manifest_can_be_protected(node):
    node.write("rows.jsonl", '{"test": "kept"}\n')
    flags = "--manifest rows.jsonl --input test:/t.py --protect /t.py"
    assert node.finish(flags, stdin="echo x >/t.py; cat /t.py")["stdout"] == "kept"


async def test_rules_can_be_changed_by_the_next_daemon(new_cluster, ordinary_user):
    cluster = new_cluster(user=ordinary_user)
    async with DSecClient(cluster.url) as client:
        sandbox = await client.run_container(Args(protect="/etc/passwd"))
        await sandbox.run_shell(FILES)
        await sandbox.set_file_rules(hide=HIDE)
        cluster.kill("node1")
        cluster.up()
        await sandbox.set_file_rules(hide="/w/a/vault")
        assert await said(sandbox, "cat /w/a/answer /w/a/vault/key") == "SECRET\n"
        assert not await succeeds(sandbox, "touch /etc/passwd")


async def test_apparmor_enforces_the_rules_and_reports_reads(node, sandbox):
    require(node, "AppArmor")
    await sandbox.run_shell("echo SECRET >'/w/odd {a,b}*\"'; echo open >'/w/odd a'")
    await sandbox.set_file_rules(protect=PROTECT, hide=[*HIDE, '/w/odd {a,b}*"'])
    assert (await said(sandbox, "cat /proc/self/attr/current")).endswith("(enforce)\n")
    result = await sandbox.run_shell(
        "ls -l /w/a >/dev/null; cat /w/a/answer /w/odd*; ls /w/a/vault"
    )
    assert (result.stdout, result.stderr.count("Permission denied")) == ("open\n", 2)

    async def counted():
        return (await sandbox.denials()).files == 3

    await eventually(counted)
    assert set((await sandbox.denials()).targets) == {
        "/w/a/answer",
        "/w/a/vault/",
        '/w/odd {a,b}*"',
    }
    escape = "echo 'changeprofile unconfined' >/proc/self/attr/current; cat /proc/self/attr/current"
    assert "(enforce)" in await said(sandbox, escape)
    profile = (await said(sandbox, "cat /proc/self/attr/current")).split()[0]
    await sandbox.stop()
    await eventually(lambda: profile not in PROFILES.read_text())
