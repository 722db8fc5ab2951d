"""Both connections, against the server code that the daemons use."""

import asyncio
import socket
from contextlib import AsyncExitStack, aclosing
from datetime import UTC, datetime

import pytest
from aiohttp import web

from dsec import api, errors
from dsec.serving import add_route, bearer_token, new_app, serving
from dsec.states import State
from dsec.units import MIB
from libdsec.transport import retry, wire
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.blocking import Connection
from libdsec.transport.endpoint import find_endpoint

CANCEL = api.Steering(action="cancel", ids=("12",))
STEERED = api.Steered(task_count=1)
PAGE = api.TaskPage(tasks=[], cursor="")


class Daemon:
    """Gives `answers` in turn: a reply, an error to raise, or a function of the HTTP request."""

    def __init__(self, socket_path):
        self.socket_path = socket_path
        self.url = f"unix://{socket_path}"
        self.answers, self.requests, self.http_requests = [], [], []
        self.running = AsyncExitStack()

    async def start(self):
        app = new_app(MIB)
        for route in (api.STEER, api.TASKS, api.OUTPUT, api.COLLECTED):
            add_route(app, route, lambda http: http, self._answer)
        served = serving(app, self.socket_path, "127.0.0.1:0")
        self.tcp_url = await self.running.enter_async_context(served)

    async def _answer(self, http, request):
        self.requests.append(request)
        self.http_requests.append(http)
        answer = self.answers.pop(0) if len(self.answers) > 1 else self.answers[0]
        if isinstance(answer, Exception):
            raise answer
        return await answer(http) if callable(answer) else answer


async def drop(http):
    http.transport.abort()
    return web.Response()


@pytest.fixture
async def daemon(tmp_path):
    # Longer than a socket's address may be.
    folder = tmp_path / ("deep" * 30)
    folder.mkdir()
    daemon = Daemon(folder / "dsec.sock")
    await daemon.start()
    yield daemon
    await daemon.running.aclose()


@pytest.fixture(params=["blocking", "async"])
async def connect(request, monkeypatch):
    """Makes the `call` of a connection, to be awaited."""
    monkeypatch.delenv("DSEC_TOKEN", raising=False)
    async with AsyncExitStack() as stack:

        def make(url, token=None, retry_s=60):
            if request.param == "async":
                connection = AsyncConnection(find_endpoint(url, token), retry_s=retry_s)
                stack.push_async_exit(aclosing(connection))
                return connection.call
            connection = stack.enter_context(Connection(url, token, retry_s=retry_s))
            return lambda *arguments: asyncio.to_thread(connection.call, *arguments)

        yield make


@pytest.mark.parametrize("address", ["url", "tcp_url"])
@pytest.mark.parametrize(
    ("route", "sent", "reply"),
    [
        (api.STEER, CANCEL, STEERED),
        (
            api.TASKS,
            api.TaskQuery(
                ids=("1_[2,3]", "4"),
                names=("a&b=c+d %41#?", "naïve\n"),
                states=(State.FAILED,),
                since=datetime(2025, 6, 30, tzinfo=UTC).astimezone(),
            ),
            PAGE,
        ),
        (
            api.OUTPUT,
            api.OutputQuery(job_id=12, index=0, stream="stderr", wait_s=0.5),
            api.OutputChunk(attempt=1, offset=0, data=b"\xff\x00", end=True),
        ),
    ],
)
async def test_requests_and_replies_arrive_unchanged(daemon, connect, address, route, sent, reply):
    daemon.answers = [reply]
    assert await connect(getattr(daemon, address), "secret\n")(route, sent) == reply
    assert daemon.requests == [sent]
    assert bearer_token(daemon.http_requests[0]) == "secret"


async def test_a_reply_of_bytes_is_not_decoded(daemon, connect):
    daemon.answers = [web.Response(body=b"\xfftar")]
    assert await connect(daemon.url)(api.COLLECTED, api.TaskRef(job_id=1, index=0)) == b"\xfftar"


async def test_calls_share_a_connection_but_not_a_key(daemon, connect):
    daemon.answers = [STEERED]
    call = connect(daemon.url)
    await call(api.STEER, CANCEL)
    await call(api.STEER, CANCEL)
    first, second = daemon.http_requests
    assert first.protocol is second.protocol
    assert first.headers[api.IDEMPOTENCY_HEADER] != second.headers[api.IDEMPOTENCY_HEADER]


async def test_a_refusal_is_raised_as_the_daemon_raised_it_and_not_sent_again(daemon, connect):
    daemon.answers = [errors.NotFound("there is no job 12")]
    with pytest.raises(errors.NotFound, match=r"^there is no job 12$"):
        await connect(daemon.url)(api.STEER, CANCEL)
    assert len(daemon.requests) == 1


async def test_a_request_is_sent_again_with_its_first_key(daemon, connect):
    daemon.answers = [drop, drop, errors.Unavailable("starting"), STEERED]
    assert await connect(daemon.url)(api.STEER, CANCEL) == STEERED
    keys = [http.headers[api.IDEMPOTENCY_HEADER] for http in daemon.http_requests]
    assert keys == [keys[0]] * 4


async def test_a_call_outlasts_a_restart(daemon, connect, monkeypatch):
    daemon.answers = [STEERED]
    call = connect(daemon.url)
    await call(api.STEER, CANCEL)
    await daemon.running.aclose()

    missed, loop = asyncio.Event(), asyncio.get_running_loop()
    after_no_connection = retry.Retry.after_no_connection

    def note_the_miss(self, error):
        loop.call_soon_threadsafe(missed.set)
        return after_no_connection(self, error)

    monkeypatch.setattr(retry.Retry, "after_no_connection", note_the_miss)
    second = asyncio.ensure_future(call(api.STEER, CANCEL))
    await missed.wait()
    await daemon.start()
    assert await second == STEERED


async def test_giving_up_says_that_the_request_may_have_acted(daemon, connect):
    daemon.answers = [drop]
    with pytest.raises(errors.Unavailable, match="may have been carried out"):
        await connect(daemon.url, retry_s=0.1)(api.STEER, CANCEL)


async def test_a_silent_daemon_is_given_up_on(daemon, connect, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE_TIMEOUT_S", 0.1)
    daemon.answers = [lambda _: asyncio.Future()]
    with pytest.raises(errors.Unavailable, match="timed out"):
        await connect(daemon.url)(api.TASKS, api.TaskQuery())


@pytest.mark.parametrize("name", ["dsec.sock", "deep" * 30 + "/dsec.sock"])
async def test_with_no_cluster_the_error_says_how_to_start_one(tmp_path, connect, name):
    with pytest.raises(errors.Unavailable, match="dsec up"):
        await connect(f"unix://{tmp_path}/{name}", retry_s=10**6)(api.STEER, CANCEL)


async def test_a_dead_controllers_socket_is_not_waited_on(tmp_path, connect, monkeypatch):
    monkeypatch.setattr(retry, "_FIRST_CONTACT_S", 0.1)
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind("dsec.sock")
    with pytest.raises(errors.Unavailable, match=r"Connection refused.*dsec up"):
        await connect(f"unix://{tmp_path}/dsec.sock", retry_s=10**6)(api.STEER, CANCEL)


@pytest.mark.parametrize("address", ["url", "tcp_url"])
async def test_a_body_that_is_too_large_gets_the_daemons_refusal(daemon, connect, address):
    daemon.answers = [STEERED]
    call = connect(getattr(daemon, address))
    with pytest.raises(errors.LimitExceeded, match="limit of 1M"):
        await call(api.STEER, api.Steering(action="cancel", names=("x" * 20 * MIB,)))
    assert await call(api.STEER, CANCEL) == STEERED


async def test_a_refusal_is_shown_though_the_daemon_hangs_up_in_mid_upload(tmp_path):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        body = b'{"code": "limit_exceeded", "message": "too large"}'
        writer.write(b"HTTP/1.1 413 No\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        writer.close()

    async with await asyncio.start_server(refuse, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        large = api.Steering(action="cancel", names=("x" * 20 * MIB,))
        with Connection(url, "", retry_s=0) as connection, pytest.raises(errors.LimitExceeded):
            await asyncio.to_thread(connection.call, api.STEER, large)


async def test_another_kind_of_server_is_named_as_such(daemon, connect):
    daemon.answers = [web.Response(status=404, text="<html>")]
    with pytest.raises(errors.DSecError, match=r"as a DSec daemon does \(HTTP 404\)"):
        await connect(daemon.url)(api.TASKS, api.TaskQuery())


async def test_text_that_is_not_utf8_is_refused_before_it_is_sent(daemon, connect):
    with pytest.raises(errors.InvalidRequest, match="not valid UTF-8"):
        await connect(daemon.url)(api.TASKS, api.TaskQuery(names=("caf\udce9",)))


@pytest.mark.parametrize(
    "url", ["host:80", "unix://relative", "http://", "http://h:port", "ftp://h"]
)
def test_a_bad_url_is_refused_with_the_forms_that_work(url):
    with pytest.raises(errors.InvalidRequest, match="http://HOST:PORT"):
        find_endpoint(url, None)


def test_the_environments_token_is_kept_from_a_private_cluster(monkeypatch):
    monkeypatch.setenv("DSEC_URL", "http://127.0.0.1:6817")
    monkeypatch.setenv("DSEC_TOKEN", "secret")
    assert find_endpoint(None, None).token == "secret"
    assert find_endpoint("unix:///private/dsec.sock", None).token == ""
