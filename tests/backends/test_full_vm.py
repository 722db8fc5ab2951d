"""A full VM under libvirt: its screen, its ports and its disk."""

import asyncio
import io
import struct
from contextlib import suppress

import pytest
from PIL import Image

from dsec import disk_files
from libdsec import DSecClient, InvalidRequest, SandboxEnded, State, Unsupported
from tests.backends.images import sh
from tests.backends.machines import monitor_of, need_machines, start_vm
from tests.support.sandboxes import eventually
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.machine, pytest.mark.timeout(400)]


@pytest.fixture
async def client(cluster, disk_image):
    async with DSecClient(cluster.url) as client:
        yield client


async def picture(sandbox):
    return Image.open(io.BytesIO(await sandbox.screenshot())).convert("RGB")


async def is_red(sandbox):
    red, green, blue = (await picture(sandbox)).getpixel((300, 20))
    return red > 128 > green + blue


async def test_what_is_typed_shows_on_its_screen_and_the_mouse_goes_where_it_is_sent(client):
    sandbox = await start_vm(client)
    assert not await is_red(sandbox)
    await sandbox.type_text("false")
    await sandbox.press("ctrl+u")
    await sandbox.type_text("printf '\\033[41m\\033[2J'\n")
    await eventually(lambda: is_red(sandbox))

    tablet = "d=$(grep -l Tablet /sys/class/input/event*/device/name); d=${d#*input/}"
    events = await sandbox.start(f"{tablet}; exec </dev/input/${{d%%/*}}; echo >&2; head -c 120")
    await anext(events.stderr)
    width, height = (await picture(sandbox)).size
    with pytest.raises(InvalidRequest, match=f"outside the screen of {width} by {height}"):
        await sandbox.click(width, 0)
    await sandbox.click(100, 50)
    x, y, _, press, _ = struct.iter_unpack("16x2xHi", (await events.wait()).stdout_bytes)
    assert (x[1] * width // 0x8000, y[1] * height // 0x8000, press) == (100, 50, (0x110, 1))


@pytest.mark.slow
async def test_a_pause_saves_it_and_a_snapshot_adds_only_its_changes(cluster, client, name):
    sandbox = await start_vm(client)
    await sh(sandbox, "echo one >/disk; echo memory >/dev/shm/note")
    await sandbox.pause()
    assert (await sandbox.state(), monitor_of(cluster, sandbox)) == (State.PAUSED, None)
    assert await sh(sandbox, "cat /dev/shm/note") == "memory\n"
    with pytest.raises(InvalidRequest, match="whole disk"):
        await sandbox.pack_diff(name)
    assert (await sandbox.pack_diff(name, keep_all=True)).size_bytes < 4 << 20
    await sandbox.stop()
    second = await start_vm(client, name)
    await sh(second, "echo two >>/disk")
    (third,) = await second.fork(1)
    assert await sh(third, "cat /disk; ls /dev/shm") == "one\ntwo\n"
    with pytest.raises(SandboxEnded, match=r"FAILED.*powered off"):
        await third.run_shell("echo o >/proc/sysrq-trigger; sleep 600")


@pytest.mark.slow
async def test_one_with_no_agent_is_driven_by_its_screen_and_its_ports(client):
    sandbox = await start_vm(client, has_agent=False, ports=[8080])

    async def page():
        with suppress(OSError):
            return (await sandbox.http(8080, timeout=2)).body

    assert await eventually(page) == b"from the guest\n"
    async with await sandbox.forward(8080) as forward:
        reader, writer = await asyncio.open_connection("127.0.0.1", forward.port)
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        assert (await reader.read()).endswith(b"from the guest\n")
        writer.close()
    await sandbox.type_text("printf '\\033[41m\\033[2J'\n")
    await eventually(lambda: is_red(sandbox))
    for call in (sandbox.run_shell("true"), sandbox.read_file("/etc/passwd")):
        with pytest.raises(Unsupported, match="no agent"):
            await call


@pytest.mark.slow
async def test_it_lives_through_a_restart_of_its_daemon(new_cluster, disk_file):
    need_machines(cluster := new_cluster())
    cluster.run(f"dimage disk {disk_file} own")
    async with DSecClient(cluster.url) as client:
        sandbox = await start_vm(client, "own")
        await sh(sandbox, "echo kept >/dev/shm/note")
        await asyncio.to_thread(lambda: (cluster.kill("node1"), cluster.up()))
        assert await sh(sandbox, "cat /dev/shm/note") == "kept\n"
        assert not await is_red(sandbox)


@pytest.mark.slow
def test_one_that_never_boots_can_be_cancelled(cluster, name):
    need_machines(cluster)
    cluster.run(f"qemu-img create -qf qcow2 d 1M; dimage disk d {name}")
    job = cluster.submit(f"--backend vm --image {name} --mem 64M --wrap true")
    sandboxes = cluster.home.node("node1").sandboxes
    wait_until(lambda: list(sandboxes.glob(f"{job}_0.*/files/disk")), "its disk")
    cluster.run(f"dcancel {job}")
    assert [task["state"] for task in cluster.wait(job)] == ["CANCELLED"]
    wait_until(lambda: not list(sandboxes.glob(f"{job}_0.*")), "its cell to go")


def test_a_raw_disk_with_a_boot_sector_is_taken_at_its_own_size():
    sector = bytes(510) + b"\x55\xaa"
    assert disk_files.examine(sector, 1 << 30, "own") == ("raw", 1 << 30)


@pytest.mark.parametrize(
    ("making", "cause"),
    [
        ("qemu-img create -qf vmdk d 1M", "neither raw nor qcow2"),
        ("qemu-img create -qf qcow2 -u -b /etc/shadow -F raw d 1M", "needs another file"),
        ("seq 1000 | gzip >d", "nor a raw disk with a boot sector"),
        ("printf 'QFI\\373' >d", "nor a raw disk with a boot sector"),
    ],
)
def test_a_disk_that_will_not_do_says_why(cluster, name, making, cause):
    need_machines(cluster)
    cluster.run(making)
    assert cause in cluster.refused(f"dimage disk d {name}")
    cluster.run(f"mkdir top; mv d top; dimage pack top {name} --at /disk")
    task = cluster.finish(f"--backend vm --image {name} --wrap true")
    assert (task["state"], cause in task["reason"]) == ("BOOT_FAIL", True)
