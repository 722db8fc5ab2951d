"""Files in and out of a sandbox."""

import asyncio
import os
import random
import stat
import struct

import pytest

from dsec.calls import CHUNK_BYTES
from libdsec import DSecContainerRunArgs, DSecError, InvalidRequest, LimitExceeded, SandboxOSError
from tests.support.sandboxes import cancel, eventually

MTIME_NS = 1_500_000_000_123_456_789
# Revision 2, effective, with CAP_NET_BIND_SERVICE permitted.
CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)


async def output(sandbox, script):
    result = await sandbox.run_shell(script)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def described(top):
    found = {}
    for path in top.rglob("*"):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[path.relative_to(top)] = (status.st_mode, status.st_mtime_ns, content)
    return found


@pytest.fixture
def tree(tmp_path):
    top = tmp_path / "tree"
    (top / "deep/er").mkdir(parents=True)
    (top / "empty").mkdir(0o700)
    (top / "deep/er/big").write_bytes(random.Random(0).randbytes(3 * CHUNK_BYTES + 1))
    (top / os.fsdecode(b"not \xff utf-8\n")).write_bytes(b"")
    (top / "run").write_text("#!/bin/sh\n")
    (top / "run").chmod(0o750)
    (top / "link").symlink_to("deep/er/big")
    (top / "dangling").symlink_to("/no/where")
    for number in range(600):
        (top / f"deep/{number}").write_text(str(number))
    for path in top.rglob("*"):
        os.utime(path, ns=(MTIME_NS, MTIME_NS), follow_symlinks=False)
    return top


@pytest.mark.parametrize("size", [0, 1, CHUNK_BYTES, CHUNK_BYTES + 1, 6 * CHUNK_BYTES])
async def test_a_file_comes_back_as_it_was_written(sandbox, size):
    await sandbox.write_file("/new/folder/file", bytes(2 * CHUNK_BYTES))
    data = random.Random(size).randbytes(size)
    await sandbox.write_file("/new/folder/file", data)
    assert await sandbox.read_file("/new/folder/file") == data


async def test_text_a_mode_and_a_relative_path_are_taken(client):
    sandbox = await client.run_container(DSecContainerRunArgs(workdir="/tmp"))
    await sandbox.write_file("hi", "#!/bin/sh\necho é\n", mode=0o755)
    assert await output(sandbox, "/tmp/hi") == "é\n"


@pytest.mark.parametrize(
    ("call", "builtin"),
    [
        (lambda s: s.read_file("/missing"), FileNotFoundError),
        (lambda s: s.read_file("/tmp"), IsADirectoryError),
        (lambda s: s.read_file("/dev/zero"), OSError),
        (lambda s: s.write_file("/etc/passwd/x", ""), NotADirectoryError),
        (lambda s: s.download("/missing", "never-made"), FileNotFoundError),
    ],
)
async def test_an_error_from_inside_is_the_builtin_too(sandbox, call, builtin):
    with pytest.raises(builtin) as error:
        await call(sandbox)
    assert isinstance(error.value, SandboxOSError)
    assert isinstance(error.value, DSecError)


async def test_a_huge_file_is_refused_at_once(sandbox, tmp_path):
    await output(sandbox, "truncate -s 1T /huge")
    with pytest.raises(LimitExceeded, match="max_bytes"):
        await sandbox.read_file("/huge")
    with pytest.raises(LimitExceeded, match="max_bytes"):
        await sandbox.download("/huge", tmp_path)
    assert not os.listdir(tmp_path)


async def test_a_tree_comes_back_as_it_went(sandbox, tree, tmp_path):
    for _ in range(2):  # The second time, over the first.
        await sandbox.upload(f"{tree}/.", "/copy")
        await sandbox.download("/copy/.", tmp_path / "back")
        assert described(tmp_path / "back") == described(tree)


@pytest.mark.parametrize(
    ("src", "dst", "lands_at"),
    [
        ("folder", "new", "new/file"),
        ("folder", "there", "there/folder/file"),
        ("folder/", "there", "there/folder/file"),
        ("folder/.", "there", "there/file"),
        ("folder/.", "new/er", "new/er/file"),
        ("folder/file", "there", "there/file"),
        ("folder/file", "new/", "new/file"),
        ("folder/file", "new/name", "new/name"),
    ],
)
async def test_a_copy_lands_where_cp_would_put_it(sandbox, tmp_path, src, dst, lands_at):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/file").write_text("x")
    await output(sandbox, "mkdir -p /in/there /out/folder; printf x >/out/folder/file")
    await sandbox.upload(f"{tmp_path}/{src}", f"/in/{dst}")
    assert await output(sandbox, "find /in -type f") == f"/in/{lands_at}\n"
    (tmp_path / "out/there").mkdir(parents=True)
    await sandbox.download(f"/out/{src}", f"{tmp_path}/out/{dst}")
    assert [p for p in (tmp_path / "out").rglob("*") if p.is_file()] == [
        tmp_path / "out" / lands_at
    ]


async def test_uploading_a_folders_contents_leaves_the_destination_as_it_is(sandbox, tmp_path):
    (tmp_path / "file").touch()
    await sandbox.upload(f"{tmp_path}/.", "/tmp")
    assert await output(sandbox, "stat -c %a /tmp; ls /tmp") == "1777\nfile\n"


async def test_an_upload_keeps_setuid_and_hard_links_and_is_the_users(client, tmp_path):
    (tmp_path / "closed").mkdir()
    (tmp_path / "closed/a").write_text("x")
    (tmp_path / "closed/a").chmod(0o4755)
    os.link(tmp_path / "closed/a", tmp_path / "b")
    (tmp_path / "closed").chmod(0o555)
    os.mkfifo(tmp_path / "pipe")
    sandbox = await client.run_container(DSecContainerRunArgs(init_user="nobody"))
    await sandbox.upload(tmp_path, "/tmp/up")
    found = await output(sandbox, "cd /tmp/up; ls; stat -c '%a %h %U' b; stat -c '%a %U' closed")
    assert found == "b\nclosed\n4755 2 nobody\n555 nobody\n"


async def test_an_upload_keeps_other_owners_and_capabilities(sandbox, tmp_path):
    (file := tmp_path / "file").write_text("x")
    try:
        os.chown(file, 1234, 56)
        os.setxattr(file, "security.capability", CAPABILITY)
    except OSError:
        pytest.skip("making such a file takes CAP_CHOWN and CAP_SETFCAP")
    await sandbox.upload(file, "/file")
    script = "import os; print(os.getxattr('/file', 'security.capability').hex())"
    found = await output(sandbox, f'stat -c %u:%g /file; python3 -c "{script}"')
    assert found == f"1234:56\n{CAPABILITY.hex()}\n"


async def test_a_missing_local_file_is_no_error_of_the_sandboxs(sandbox, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing") as error:
        await sandbox.upload(tmp_path / "missing", "/x")
    assert not isinstance(error.value, DSecError)


async def test_a_download_brings_no_setuid_bit_and_no_special_file(sandbox, tmp_path, caplog):
    await output(sandbox, "mkdir /o; cd /o; mkfifo pipe; mkdir -m 2000 d; >f; chmod 6755 f")
    await sandbox.download("/o/.", tmp_path)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert {name: mode & 0o7700 for name, mode in modes.items()} == {"d": 0o700, "f": 0o700}
    assert "/pipe" in caplog.text


async def test_a_download_never_writes_through_a_planted_symlink(sandbox, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("mine")
    dst = tmp_path / "dst"
    await output(sandbox, f"mkdir /o; ln -s {outside} /o/d; ln -s {outside}/file /o/f")
    await sandbox.download("/o/.", dst)
    await output(sandbox, "cd /o; rm d f; mkdir d; echo theirs | tee f d/file")
    await sandbox.download("/o/f", dst / "f")
    assert not (dst / "f").is_symlink()
    with pytest.raises(OSError, match="symlink is in the way"):
        await sandbox.download("/o/.", dst)
    with pytest.raises(InvalidRequest, match="is a symlink"):
        await sandbox.download("/o/d/file", dst / "d")
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"file": "mine"}


@pytest.mark.parametrize(
    ("script", "limits", "message"),
    [
        ("touch {1..11}", {"max_entries": 10}, "max_entries"),
        ("truncate -s 600 a b", {"max_bytes": 1000}, "max_bytes"),
        ("mkdir -p $(printf 'd/%.0s' {1..200})", {}, "deep"),
    ],
)
async def test_a_download_is_bounded(sandbox, tmp_path, script, limits, message):
    await output(sandbox, f"mkdir /o; cd /o; {script}")
    with pytest.raises(LimitExceeded, match=message):
        await sandbox.download("/o", tmp_path, **limits)


async def test_a_cancelled_download_leaves_the_old_file_and_no_part(sandbox, tmp_path):
    (tmp_path / "big").write_text("old")
    await output(sandbox, "truncate -s 3G /big")
    copying = asyncio.create_task(sandbox.download("/big", tmp_path))
    await eventually(lambda: len(os.listdir(tmp_path)) == 2)
    await cancel(copying)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"big": "old"}
