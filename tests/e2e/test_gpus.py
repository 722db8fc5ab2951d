"""GPUs, for which links to harmless devices stand in. Each is told by its name."""

import os

import pytest

from libdsec import DSecClient, DSecContainerRunArgs, DSecFnCallArgs
from tests.support.accounts import current_account
from tests.support.clusters import private_cluster, public_folder
from tests.support.features import require
from tests.support.waiting import wait_until

pytestmark = pytest.mark.kernel

MINE = "cd /dev; echo nvidia[0-9]*"
LIBRARY = "int cuInit(void) { return 42; }"


@pytest.fixture(scope="module", params=["own cluster", "ordinary user's cluster"])
def node(request, ordinary_user):
    account = current_account() if request.param == "own cluster" else ordinary_user
    with public_folder(account) as driver:
        for name in ("nvidia0", "nvidia1", "nvidiactl"):
            (driver / name).symlink_to("/dev/zero")
        for minor, model in enumerate(("NVIDIA H100 80GB HBM3", "NVIDIA GeForce RTX 4090")):
            (driver / f"{minor}.info").write_text(
                f"Model: \t\t {model}\nDevice Minor: \t {minor}\n"
            )
        config = f"""[gpus]
            shares = 2
            devices = ["{driver}/nvidia[0-9]*"]
            helpers = ["{driver}/nvidiactl", "{driver}/absent"]
            information = "{driver}/*.info"
            libraries = ["{driver}/libcuda.so*"]
            programs = ["{driver}/nvidia-smi"]"""
        with private_cluster(account, config) as cluster:
            cluster.run(f"cc -shared -fPIC -xc - -o {driver}/libcuda.so.550", stdin=LIBRARY)
            cluster.run(f"cd {driver}; ln -s libcuda.so.550 libcuda.so.1; cp /bin/echo nvidia-smi")
            cluster.up("--nodes 2 --cpus 8 --mem 16G")
            yield cluster


@pytest.fixture
async def client(node):
    async with DSecClient(node.url) as client:
        yield client
    node.run(f"dcancel -u {current_account().name}")
    wait_until(lambda: not os.listdir(node.home.node("node1").sandboxes))


async def start(client, **args):
    sandbox = await client.run_container(DSecContainerRunArgs(**args))
    return sandbox, (await sandbox.run_shell(MINE)).stdout.strip()


def test_one_node_of_a_machine_finds_them_with_their_types(node):
    assert [each["gres"] for each in node.json("dinfo --json")] == [
        {"gpu:h100": 1, "gpu:rtx4090": 1},
        {},
    ]
    assert "none that it may use has gpu:3" in node.refused("dsub --gpus 3 --wrap true")
    assert "needs --gpus" in node.refused("dsub --gpu-mode exclusive --wrap true")
    assert "asked for twice" in node.refused("dsub --gpus 1 --gres gpu:2 --wrap true")


@pytest.mark.parametrize("kind", ["--image host", "--host-job", "--backend fncall"])
def test_a_task_has_its_devices_and_the_driver_and_no_others(node, kind):
    if "fncall" in kind:
        require(node, "subordinate ids")
    script = f"""{MINE}; head -qc1 nvidia1 nvidiactl /dev/null | wc -c
        nvidia-smi $CUDA_VISIBLE_DEVICES
        /usr/bin/python3 -c 'import ctypes; print(ctypes.CDLL("libcuda.so.1").cuInit())'
        true >>/dev/gpu/lib/libcuda.so.1 || touch /dev/shm/fine && echo $SLURM_GPUS_ON_NODE"""
    assert node.finish(f"{kind} -G rtx4090:1", stdin=script)["stdout"] == "nvidia1\n2\n0\n42\n1\n"
    assert node.finish(kind, stdin=f"{MINE}; ls gpu")["stdout"] == "nvidia[0-9]*\n"


async def test_sharers_spread_out_up_to_the_bound(node, client):
    started = [await start(client, gpus=1) for _ in range(4)]
    assert sorted(mine for _, mine in started) == ["nvidia0", "nvidia0", "nvidia1", "nvidia1"]
    job = node.submit("--image host --gres gpu:1", stdin=MINE)
    assert node.tasks(job)[0]["reason"] == "Resources"
    await started[1][0].stop()
    assert node.log(node.wait(job)[0]).strip() == started[1][1]


async def test_an_exclusive_task_waits_for_a_gpu_to_empty_and_keeps_others_off(node, client):
    (_, busy_gpu), (leaving, freed_gpu) = [await start(client, gpus=1) for _ in range(2)]
    job = node.submit("--image host --gpus 1 --gpu-mode exclusive", stdin=f"{MINE}; sleep 600")
    node.wait_for_state(job, "CONFIGURING")
    await leaving.stop()
    node.wait_for_state(job, "RUNNING")
    assert node.output(f"dexec {job} -- sh -c '{MINE}'").strip() == freed_gpu
    node.kill("node1")
    node.up()
    assert (await start(client, gpus=1))[1] == busy_gpu
    node.run(f"dcancel {job}")
    node.wait(job)


async def test_calls_have_gpus_too(node, client):
    require(node, "subordinate ids")
    code = "import ctypes, glob\n"
    code += "print(ctypes.CDLL('libcuda.so.1').cuInit(), len(glob.glob('/dev/nvidia?')))"
    result = await client.call(DSecFnCallArgs(code=code, gpus=2, gpu_mode="exclusive"))
    assert result.stdout == "42 2\n"
