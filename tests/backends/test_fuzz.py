"""Both ends of the agent's channel take garbage. DSEC_FUZZ_ROUNDS makes the C run longer."""

import asyncio
import os
import random
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsec.backends.agent
from dsec.backends.agent.channel import AgentLost, Channel
from dsec.backends.agent.messages import (
    Audience,
    Bounds,
    Chunk,
    Confinement,
    Kind,
    ScriptSettings,
    Spawn,
)
from dsec.backends.agent.protocol import Agent, Verb
from dsec.frames import HEADER, pack
from dsec.plan import Plan
from dsec.spec import Terminal
from tests.support.features import require
from tests.support.waiting import TIME_SCALE, scaled, wait_until

SOURCES = Path(dsec.backends.agent.__file__).parent
ROUNDS = int(os.environ.get("DSEC_FUZZ_ROUNDS", 20_000 / TIME_SCALE))

QUESTIONS = [
    lambda agent: agent.hello(),
    lambda agent: agent.wait("key"),
    lambda agent: agent.read_output("key", "stdout", 0, 1),
    lambda agent: agent.whole_output("key", "stdout", Chunk(0, b"", False), 100),
    lambda agent: agent.read_file("/file"),
    lambda agent: agent.stat("/file", True),
    lambda agent: agent.list_folder("/", 0),
]
numbers = st.integers(-2, 3) | st.integers(-(2**63), 2**63 - 1)
payloads = st.binary(max_size=80) | st.lists(numbers | st.binary(max_size=8), max_size=16).map(
    lambda fields: pack(*fields)
)
frames = st.binary(max_size=40) | st.builds(
    lambda request_id, code, payload: HEADER.pack(len(payload), request_id, code, 0) + payload,
    st.sampled_from([1, 1, 1, 2, 9]),
    st.sampled_from([0, 0, 0, 0, 2, 4095, 2**32 - 1]),
    payloads,
)


@settings(derandomize=True, max_examples=1500, deadline=None)
@given(st.sampled_from(QUESTIONS), st.lists(frames, max_size=3))
def test_whatever_an_agent_sends_is_an_answer_an_errno_or_its_loss(question, replies):
    async def converse():
        crashes = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: crashes.append(context))
        ours, theirs = socket.socketpair()
        with theirs:
            channel = await Channel.over(ours)
            asking = asyncio.ensure_future(question(Agent(channel)))
            await asyncio.sleep(0)
            theirs.sendall(b"".join(replies))
            theirs.shutdown(socket.SHUT_WR)
            with suppress(AgentLost, OSError):
                await asking
            await channel.closed.wait()
        assert crashes == []

    asyncio.run(converse())


async def test_a_frame_that_claims_to_be_huge_is_refused_before_it_is_read():
    ours, theirs = socket.socketpair()
    with theirs:
        asking = (await Channel.over(ours)).ask(Verb.HELLO)
        theirs.sendall(HEADER.pack(2**31, 1, 0, 0))
        with pytest.raises(AgentLost, match="too large"):
            await asking


def honest_request(chance):
    key, other = (chance.choice("abcdefgh") for _ in range(2))
    bounds = Bounds(timeout_s=0.02, head_bytes=9, tail_bytes=9, patience_s=chance.choice([0, 0.01]))
    plan = Plan()
    plan.make_folders("made/deep")
    plan.affinity([0, 1])
    plan.become(0, 0, [1, 2])
    kind = chance.choice([Kind.COMMAND] * 8 + [Kind.SHELL] * 3 + [Kind.SCRIPT])
    script = ScriptSettings(
        grace_ms=1,
        warn_after_ms=1,
        warning_signal=10,
        warning_audience=Audience.OTHERS,
        sink_slots=(1, 1),
        sink_bytes=9,
    )
    spawn = Spawn(
        kind=kind,
        programs=("none", chance.choice(["cat", "yes", "true", "sh"])),
        arguments=(),
        env={"PATH": "/usr/bin"},
        confinement=Confinement(bytes(plan), 0),
        bounds=bounds,
        stdin=b"echo in\n",
        keeps_stdin_open=chance.random() < 0.5,
        terminal=chance.choice([None, None, Terminal()]),
        script=script if kind is Kind.SCRIPT else None,
    )
    requests = {
        Verb.SPAWN: pack(key) + bytes(spawn),
        Verb.WAIT: pack(key, 5, "made"),
        Verb.SIGNAL: pack(key, chance.choice([0, 0, 15]), 2, 0, 1),
        Verb.READ_OUTPUT: pack(key, 0, chance.randrange(30), chance.randrange(3)),
        Verb.WRITE_INPUT: pack(key, 0, b"more", chance.randrange(2)),
        Verb.RESIZE: pack(key, 1, 1),
        Verb.RELEASE: pack(key),
        Verb.RUN_IN_SHELL: pack(key, other)
        + bytes(bounds)
        + pack(2, "echo 2 0 >&0\n", "echo 3 0 >&0\n"),
        Verb.CONNECT: pack(key) + bytes(bounds) + pack(9, b"data"),
        Verb.WRITE_FILE: pack(f"made/{key}", 0, 0o644, 0, 0, b"data"),
        Verb.READ_FILE: pack(f"made/{key}", 0, 1),
        Verb.LIST_FOLDER: pack("made", 0),
        Verb.STAT: pack(f"made/{key}", 0),
        Verb.MAKE_ENTRY: pack(f"/tmp/made/{key}", chance.randrange(3), f"/tmp/made/{other}", 0, 0),
        Verb.SET_ATTRIBUTES: pack(f"made/{key}", 1, 0o600, -5, 0, 0, b""),
    }
    return chance.choice(list(requests.items()))


def mutated(chance, fields):
    data = bytearray(fields)
    for _ in range(chance.choice([0, 1, 1, 2, 8])):
        at = chance.randrange(len(data) + 1)
        extreme = pack(chance.choice([-1, 0, 2**31, 2**32, 2**63 - 1, -(2**63)]))
        data[at : at + chance.choice([0, 1, 8, len(data)])] = chance.choice(
            [b"", chance.randbytes(1), extreme]
        )
    return bytes(data)


@pytest.mark.kernel
@pytest.mark.timeout(900)
def test_the_agent_takes_mutated_requests_under_the_sanitizers(cluster):
    """It obeys what it understands, so it runs inside a sealed sandbox."""
    require(cluster, "a memory cgroup")  # An rlimit leaves no room for the sanitizer's shadow.
    sources = [path for path in SOURCES.glob("*.c") if path.name != "main.c"]
    flags = ["-D_GNU_SOURCE", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    harness = Path(__file__).with_name("agent_harness.c")
    cluster.run(["cc", *flags, "-I", SOURCES, "-o", "harness", harness, *sources])
    options = "detect_leaks=0:log_path=/fuzz/report"
    start = f"ASAN_OPTIONS={options} UBSAN_OPTIONS={options} exec /fuzz/harness /fuzz/socket"
    job = cluster.submit(f"--image host --bind .:/fuzz -D /tmp --mem 2G --wrap '{start}'")
    wait_until((cluster.folder / "socket").exists)

    chance, answered = random.Random(7), set()
    for _ in range(ROUNDS // 50):
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(scaled(30))
            reports = [path.read_text() for path in cluster.folder.glob("report*")]
            assert reports == []
            connection.connect(str(cluster.folder / "socket"))
            verbs = []
            for request_id in range(50):
                verb, fields = honest_request(chance)
                fields = mutated(chance, fields)
                verbs.append(verb)
                connection.sendall(HEADER.pack(len(fields), request_id, verb, 1) + fields)
            for _ in verbs:
                header = replies.read(HEADER.size)
                assert header, [path.read_text() for path in cluster.folder.glob("report*")]
                length, request_id, code, _ = HEADER.unpack(header)
                replies.read(length)
                answered |= set() if code else {verbs[request_id]}
            # Then what is not even a frame. No byte of it is 1, the verb that ends the agent.
            connection.sendall(chance.randbytes(64).replace(b"\1", b"\2"))

    assert list(cluster.folder.glob("report*")) == []
    assert cluster.states(job) == ["RUNNING"]
    assert len(answered) >= 12, "too few requests got past the parser to mean anything"
