"""A real controller, a client, and nodes that speak the real link but do only what a test says."""

import asyncio
import hashlib
import signal
import sqlite3
import sys
import time
from collections import deque
from contextlib import AsyncExitStack, closing, suppress

import aiohttp
import msgspec

from dsec import api, link
from dsec.config import load_config
from dsec.dsecctld.main import serve
from dsec.home import Home, socket_address
from dsec.spec import InteractiveSpec, JobSpec, Row
from dsec.states import State
from dsec.units import GIB
from libdsec.transport.endpoint import Endpoint
from libdsec.transport.wire import decode_reply, encode_request
from tests.support.databases import shared_server, with_database
from tests.support.sandboxes import eventually
from tests.support.waiting import DEFAULT_TIMEOUT_S, scaled


def submission(rows=(), test_only=False, **fields):
    if rows:
        fields.setdefault("array", f"0-{len(rows) - 1}")
    spec = JobSpec(**{"name": "test", "script": b"true", "image": "host", **fields})
    rows = [
        r if isinstance(r, Row) else Row(data=msgspec.Raw(msgspec.json.encode(r))) for r in rows
    ]
    return api.Submission(spec=spec, rows=rows, test_only=test_only)


class Rig:
    def __init__(self, path, config, as_process):
        self.home = Home(path)
        self.home.create()
        self._database = "" if "[database]" in config else with_database("")
        self.configure(config)
        self._as_process = as_process
        self._stack = AsyncExitStack()
        address = self._stack.enter_context(socket_address(self.home.socket))
        self.session = aiohttp.ClientSession(connector=aiohttp.UnixConnector(address))
        self._stack.push_async_callback(self.session.close)
        self._stack.push_async_callback(self.stop)
        self.process = self._task = None

    def configure(self, config):
        self.home.config.write_text(config + self._database)

    async def start(self):
        if self._as_process:
            self.process = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "dsec.dsecctld.main", "--home", self.home.path
            )
        else:
            self._task = asyncio.create_task(serve(self.home))

        async def answers():
            assert self.process.returncode is None if self.process else not self._task.done()
            with suppress(aiohttp.ClientError):
                return await self.call(api.HEALTH)

        await eventually(answers)

    async def stop(self):
        if self.process:
            self.process.send_signal(signal.SIGKILL)
            await self.process.wait()
        elif self._task:
            self._task.cancel()
            with suppress(asyncio.CancelledError):
                await self._task
        self.process = self._task = None

    async def restart(self):
        await self.stop()
        await self.start()

    async def close(self):
        await self._stack.aclose()

    def sql(self, statement, *parameters):
        if url := load_config(self.home.config).database.url:
            name = url.rpartition("/")[2]
            return shared_server().sql(name, statement.replace("?", "%s"), *parameters)
        with closing(sqlite3.connect(self.home.database)) as database, database:
            return database.execute(statement, parameters).fetchall()

    async def add_users(self, *names):
        """Each one's token is their name."""
        await self.stop()
        for name in names:
            self.sql(
                "INSERT INTO tokens (sha256, user_name, scopes, created_at) VALUES (?, ?, ?, 0)",
                *(hashlib.sha256(name.encode()).hexdigest(), name, "jobs"),
            )
        await self.start()

    async def call(self, route, request=None, *, token="", key=None, url=None, **fields):
        endpoint = Endpoint(url or self.home.url, token)
        message = encode_request(endpoint, route, request or route.request(**fields))
        headers = message.headers | ({api.IDEMPOTENCY_HEADER: key} if key is not None else {})
        async with (aiohttp.request if url else self.session.request)(
            message.method,
            (url or "http://controller") + message.target,
            headers=headers,
            data=message.body,
        ) as response:
            return decode_reply(endpoint, route, response.status, await response.read())

    async def submit(self, token="", key=None, **fields):
        return (await self.call(api.SUBMIT, submission(**fields), token=token, key=key)).job_id

    async def create(self, *specs, keys=None, together=False, group_size=1, **options):
        """One sandbox for each spec, given as a dict; or with `keys`, for each of those."""
        specs = [InteractiveSpec(**spec) for spec in specs or [{}]]
        wanted = [
            api.WantedSandbox(spec=place % len(specs), key=key)
            for place, key in enumerate(keys or [""] * len(specs))
        ]
        request = api.Creation(
            specs=specs, sandboxes=wanted, together=together, group_size=group_size
        )
        return await self.call(api.CREATE, request, **options)

    async def ready(self, *ids, wait_s=30, **options):
        return await self.call(api.READY, ids=tuple(map(str, ids)), wait_s=wait_s, **options)

    async def sandboxes(self, **fields):
        found, cursor = [], ""
        while True:
            page = await self.call(api.SANDBOXES, cursor=cursor, **fields)
            found += page.sandboxes
            if not (cursor := page.cursor):
                return found

    async def steer(self, action, *ids, **fields):
        reply = await self.call(api.STEER, action=action, ids=tuple(map(str, ids)), **fields)
        return reply.task_count

    async def update(self, job_id, **fields):
        await self.call(api.UPDATE, job_id=job_id, **fields)

    async def queue(self, **fields):
        entries = await self.call(api.QUEUE, **fields)
        return [(entry.job_id, entry.indices, entry.state, entry.reason) for entry in entries]

    async def tasks(self, **fields):
        page = await self.call(api.TASKS, **fields)
        found = page.tasks
        while page.cursor:
            page = await self.call(api.TASKS, cursor=page.cursor, **fields)
            found += page.tasks
        return found

    async def states(self, **fields):
        return [task.state for task in await self.tasks(**fields)]

    async def dial(self, name="a", cpus=2, *, like=None, has=(), token="", traits=None, **fields):
        """A node that has said hello. `like` is its earlier connection."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        socket = await self.session.ws_connect(
            f"http://controller{link.PATH}", headers=headers, max_msg_size=0
        )
        node = ScriptedNode(socket)
        self._stack.push_async_callback(node.hang_up)
        offer = link.Offer(
            cpu_millis=cpus * 1000,
            memory_bytes=8 * GIB,
            backends=("container",),
            cpu_overcommit=64,
            memory_overcommit=8,
            **traits or {},
        )
        usual = {
            "version": link.VERSION,
            "release": "test",
            "pid": 1,
            "cluster_id": like.welcome.cluster_id if like else "",
            "incarnation": "first",
            "offer": offer,
            "unix_url": "unix:///node.sock",
        }
        hello = link.Hello(name=name, attempts=tuple(has), **usual | fields)
        await socket.send_bytes(msgspec.msgpack.encode(hello))
        return node

    async def node(self, *arguments, **fields):
        """A node that has been welcomed, and sends heartbeats until it hangs up."""
        node = await self.dial(*arguments, **fields)
        node.welcome = await node.expect(link.Welcome)
        node.beating = asyncio.create_task(node.beat())
        return node


class ScriptedNode:
    def __init__(self, socket):
        self.socket = socket
        self.beating = None
        self.definitions = {}
        self._orders = deque()

    async def hang_up(self):
        if self.beating:
            self.beating.cancel()
        await self.socket.close()

    async def beat(self):
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(self.welcome.heartbeat_s)
                await self.send(link.Heartbeat(load=0.5))

    async def send(self, *reports):
        await self.socket.send_bytes(msgspec.msgpack.encode(reports))

    async def _next(self):
        while not self._orders:
            frame = await self.socket.receive_bytes(timeout=scaled(DEFAULT_TIMEOUT_S))
            orders = msgspec.msgpack.decode(frame, type=link.Orders)
            self.epoch = orders.epoch
            self._orders += orders.orders
        order = self._orders.popleft()
        if isinstance(order, link.DefineJob):
            self.definitions[order.job_id] = order
        elif isinstance(order, link.UndefineJob):
            del self.definitions[order.job_id]
        elif isinstance(order, link.Start):
            assert order.attempt.job_id in self.definitions
        return order

    async def expect(self, kind):
        """The next order that concerns an attempt or the link, which must be of this kind."""
        while isinstance(
            order := await self._next(), link.Pong | link.DefineJob | link.UndefineJob
        ):
            pass
        assert isinstance(order, kind), order
        return order

    async def sync(self, problem=""):
        """Wait until the controller has heard all so far. Returns the orders that came first."""
        await self.send(link.Heartbeat(load=0.5, problem=problem))
        orders = []
        while not isinstance(order := await self._next(), link.Pong):
            orders.append(order)
        return orders

    async def start(self):
        attempt = (await self.expect(link.Start)).attempt
        await self.send(link.Started(attempt=attempt, at=time.time()))
        return attempt

    async def obey_pause(self):
        order = await self.expect(link.Pause)
        await self.rest(order.attempt, "paused", order.cause)
        return order

    async def rest(self, attempt, state, cause=None, **fields):
        await self.send(link.Rest(attempt=attempt, state=state, cause=cause, **fields))

    async def report_end(self, attempt, state=State.COMPLETED, **fields):
        usual = {"started_at": time.time() - 10, "ended_at": time.time()}
        await self.send(
            link.Ended(attempt=attempt, outcome=link.Outcome(state=state, **usual | fields))
        )

    async def end(self, attempt, state=State.COMPLETED, **fields):
        await self.report_end(attempt, state, **fields)
        assert (await self.expect(link.Forget)).attempt == attempt

    async def run(self, state=State.COMPLETED, **fields):
        await self.end(attempt := await self.start(), state, **fields)
        return attempt
