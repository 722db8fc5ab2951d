"""The service `process.Process`: commands and terminals."""

import asyncio
import signal
from contextlib import aclosing

from aiohttp import web

from dsec.contrib.e2b.guests import Gateway, Guest
from dsec.contrib.e2b.output import ProcessConfig, Running
from dsec.contrib.e2b.wire import Message, Replies, read_first, read_stream, read_unary, user_of
from dsec.serving import json_response
from libdsec import InvalidRequest, NotFound, Process

# Clients name a process by its pid, and may hand that to `kill`. So it says its own first.
_SAYING_ITS_PID = ("/bin/sh", "-c", 'echo $$; exec "$@"', "sh")
_MAX_PID_LINE_BYTES = 16
_SIGNALS = {"SIGNAL_SIGTERM": signal.SIGTERM, "SIGNAL_SIGKILL": signal.SIGKILL}


class Size(Message):
    cols: int = 80
    rows: int = 24


class Pty(Message):
    size: Size | None = None


class Start(Message):
    process: ProcessConfig
    pty: Pty | None = None
    tag: str | None = None
    stdin: bool = True


class Selector(Message):
    pid: int | None = None
    tag: str | None = None


class Input(Message):
    stdin: bytes = b""
    pty: bytes = b""


class About(Message):
    """Any request about a process that runs."""

    process: Selector | None = None
    input: Input | None = None
    pty: Pty | None = None
    signal: str | int = 0


class InputEvent(Message):
    start: About | None = None
    data: About | None = None


async def start(gateway: Gateway, http: web.Request) -> web.StreamResponse:
    guest, sandbox = await gateway.enter(http)
    request = await read_first(http, Start)
    config, size = request.process, request.pty and (request.pty.size or Size())
    process = await sandbox.start(
        [*_SAYING_ITS_PID, config.cmd, *config.args],
        _timeout_s(http),
        cwd=config.cwd or None,
        env=config.envs,
        user=user_of(http),
        terminal=(size.rows, size.cols) if size else None,
    )
    replies = Replies()
    try:
        pid, first = await _read_pid(process)
        if not (request.stdin or size):
            await process.close_stdin()
        await replies.response.prepare(http)
        await replies.send({"event": {"start": {"pid": pid}}})
    except (asyncio.CancelledError, ConnectionError):
        await process.kill()  # Its client has left, and could never name it.
        raise
    running = guest.processes[pid] = Running(process, pid, config, request.tag, bool(size))

    async def relay() -> None:
        await running.relay(first)
        if guest.processes.get(pid) is running:
            del guest.processes[pid]

    gateway.tasks.create_task(relay())
    return await _follow(running, replies)


async def connect(gateway: Gateway, http: web.Request) -> web.StreamResponse:
    running = _find(await _guest(gateway, http), await read_first(http, About))
    await (replies := Replies()).response.prepare(http)
    await replies.send({"event": {"start": {"pid": running.pid}}})
    return await _follow(running, replies)


async def list_processes(gateway: Gateway, http: web.Request) -> web.Response:
    found = (await _guest(gateway, http)).processes.values()
    entries = [{"config": each.config, "pid": each.pid, "tag": each.tag} for each in found]
    return json_response({"processes": entries})


async def send_input(gateway: Gateway, http: web.Request) -> web.Response:
    running, request = await _target(gateway, http)
    await _write(running, request)
    return json_response({})


async def stream_input(gateway: Gateway, http: web.Request) -> web.StreamResponse:
    guest, running = await _guest(gateway, http), None
    async for event in read_stream(http, InputEvent):
        if event.start:
            running = _find(guest, event.start)
        elif event.data:
            if running is None:
                raise InvalidRequest("input came before the stream named its process")
            await _write(running, event.data)
    await (replies := Replies()).response.prepare(http)
    await replies.send({})
    return await replies.end()


async def close_stdin(gateway: Gateway, http: web.Request) -> web.Response:
    running, _ = await _target(gateway, http)
    await running.process.close_stdin()
    return json_response({})


async def send_signal(gateway: Gateway, http: web.Request) -> web.Response:
    running, request = await _target(gateway, http)
    number = _SIGNALS.get(request.signal) if isinstance(request.signal, str) else request.signal
    if number == signal.SIGKILL:
        await running.process.kill()
    elif number == signal.SIGTERM:
        await running.process.signal(number)
    else:
        raise InvalidRequest(f"{request.signal!r} is neither {' nor '.join(_SIGNALS)}")
    return json_response({})


async def update(gateway: Gateway, http: web.Request) -> web.Response:
    running, request = await _target(gateway, http)
    if size := request.pty and request.pty.size:
        await running.process.resize(size.rows, size.cols)
    return json_response({})


async def _follow(running: Running, replies: Replies) -> web.StreamResponse:
    running.listeners.add(replies)
    try:
        await running.listen(replies)
    finally:
        running.listeners.remove(replies)
    return await replies.end(running.error)


async def _read_pid(process: Process) -> tuple[int, bytes]:
    """And the output that came with it."""
    said = b""
    async with aclosing(process.stdout) as pieces:
        async for piece in pieces:
            said += piece
            if b"\n" in said or len(said) > _MAX_PID_LINE_BYTES:
                break
    line, _, rest = said.partition(b"\n")
    if len(line) <= _MAX_PID_LINE_BYTES and line.strip().isdigit():
        return int(line), rest
    await process.kill()
    result = await process.wait()
    raise InvalidRequest(f"the command did not start: {(result.stderr or result.stdout).strip()}")


def _timeout_s(http: web.Request) -> float | None:
    text = http.headers.get("Connect-Timeout-Ms", "0")
    if not (text.isascii() and text.isdecimal() and len(text) <= 10):
        raise InvalidRequest(f"Connect-Timeout-Ms is {text!r}, and not a number")
    return int(text) / 1000 or None


async def _guest(gateway: Gateway, http: web.Request) -> Guest:
    guest, sandbox = await gateway.enter(http)
    await gateway.check_lives(guest, sandbox)
    return guest


async def _target(gateway: Gateway, http: web.Request) -> tuple[Running, About]:
    guest = await _guest(gateway, http)
    request = await read_unary(http, About)
    return _find(guest, request), request


def _find(guest: Guest, request: About) -> Running:
    wanted = request.process or Selector()
    for running in guest.processes.values():
        if running.pid == wanted.pid or (wanted.tag and running.tag == wanted.tag):
            return running
    raise NotFound(f"there is no process {wanted.tag or wanted.pid}")


async def _write(running: Running, request: About) -> None:
    if request.input:
        await running.process.write(request.input.stdin or request.input.pty)
