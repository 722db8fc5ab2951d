"""Where PostgreSQL differs from SQLite, and how it keeps two controllers from both writing."""

import asyncio
import signal
from contextlib import ExitStack, aclosing, closing, suppress

import aiohttp
import pytest
from sqlalchemy import text

from dsec import api
from dsec.cluster.backup import make_standby
from dsec.config import DatabaseConfig, load_config
from dsec.dsecctld.db.opening import open_database
from dsec.dsecctld.main import serve
from dsec.errors import (
    Conflict,
    InvalidRequest,
    LimitExceeded,
    NotFound,
    StorageFailed,
    Unsupported,
)
from dsec.home import Home
from dsec.states import State
from libdsec.transport.asynchronous import AsyncConnection
from libdsec.transport.blocking import Connection
from libdsec.transport.endpoint import Endpoint
from tests.dsecctld.rig import submission
from tests.support.databases import shared_server
from tests.support.sandboxes import eventually
from tests.support.waiting import scaled

ADD_CHORE = text("INSERT INTO chores VALUES ('mine', 1)")


@pytest.fixture
def server():
    return shared_server()


@pytest.fixture
async def rig(new_rig, server):
    return await new_rig(server.config(server.new_database(), takeover_s=60))


@pytest.fixture
async def open_as(tmp_path, server):
    """Gives the database of that name as the controller of that home sees it."""

    def make(home_name, name):
        (home := Home(tmp_path / home_name)).create()
        config = DatabaseConfig(server.url(name), str(server.password_file), takeover_s=60)
        return stack.enter_context(closing(open_database(home, config)))

    with ExitStack() as stack:
        yield make


async def nothing():
    pass


async def test_odd_text_and_large_numbers_are_kept_or_refused_and_block_no_commit(rig):
    node = await rig.node()
    await rig.submit()
    large = {"max_memory_bytes": 2**50, "result": b'"\\u0000"'}
    await node.run(State.FAILED, reason='a\0b \\u0000 \\\0 é\n",{null}', **large)
    (task,) = await rig.tasks()
    assert task.reason == 'a\ufffdb \\u0000 \\\ufffd é\n",{null}'
    assert (task.max_memory_bytes, task.result) == (2**50, "\0")
    assert await rig.tasks(names=("a\0",)) == []
    with pytest.raises(NotFound):
        await rig.call(api.OUTPUT, job_id=1, index=0, attempt=2**40)
    key = "".join(chr(0x10000 + n * 7919 % 0xFFFF) for n in range(501))
    with pytest.raises(LimitExceeded, match="2,000 bytes"):
        await rig.create(keys=[key])
    assert [(await rig.create(keys=[key[1:]]))[0].existed for _ in "12"] == [False, True]
    await rig.stop()
    rig.sql("DELETE FROM sandbox_keys; DELETE FROM attempts; DELETE FROM tasks")
    rig.sql("DELETE FROM interactive_specs; DELETE FROM definitions; DELETE FROM jobs")
    await rig.start()
    assert await rig.submit() == 3


async def test_a_write_that_the_server_refuses_is_an_error_and_the_next_works(rig):
    rig.sql(
        "CREATE FUNCTION full_disk() RETURNS trigger LANGUAGE plpgsql AS"
        " $$ BEGIN RAISE disk_full; END $$;"
        "CREATE TRIGGER broken BEFORE INSERT ON jobs EXECUTE FUNCTION full_disk()"
    )
    with pytest.raises(StorageFailed, match=r"can't write the database postgresql:.*disk_full"):
        await rig.submit()
    rig.sql("DROP TRIGGER broken ON jobs")
    assert await rig.submit() == 1


async def test_a_controller_that_loses_its_sessions_starts_over_with_all_it_acknowledged(rig):
    await rig.submit(key="first")
    rig.sql(
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity"
        " WHERE datname = current_database() AND application_name = 'dsecctld worker'"
    )
    with pytest.raises(aiohttp.ClientError):
        await rig.submit(key="second")

    async def serves():
        with suppress(aiohttp.ClientError):
            has_begun = rig.sql("SELECT epoch FROM cluster") == [(2,)]
            return has_begun and not (await rig.call(api.HEALTH)).waiting

    await eventually(serves)
    assert [await rig.submit(key=key) for key in ("first", "second")] == [1, 2]


async def test_no_write_lands_once_a_later_epoch_has_begun(open_as, server):
    old = open_as("a", name := server.new_database())
    await old.take_over(nothing)
    assert old.is_held()
    server.sql(name, "UPDATE cluster SET epoch = epoch + 1")
    with pytest.raises(asyncio.CancelledError):
        await old.write(lambda connection: connection.execute(ADD_CHORE))
    assert old.lost.result() == "another controller has taken over"
    assert not old.is_held()
    assert server.sql(name, "SELECT * FROM chores") == []


async def test_a_standby_takes_over_from_one_that_is_stuck_within_a_write(open_as, server):
    old, new = open_as("a", name := server.new_database()), open_as("a", name)
    await old.take_over(nothing)
    loop, stands_by, is_within = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    async def stand_by():
        stands_by.set()

    def stuck(connection):
        connection.execute(ADD_CHORE)
        loop.call_soon_threadsafe(is_within.set)
        asyncio.run_coroutine_threadsafe(asyncio.wait([taking], timeout=60), loop).result()

    taking = asyncio.create_task(new.take_over(stand_by))
    writing = asyncio.create_task(old.write(stuck))
    await asyncio.gather(stands_by.wait(), is_within.wait())
    assert not taking.done()
    server.sql(
        name,
        "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory'"
        " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
    )
    await asyncio.wait([taking, writing])
    assert (new.has_led, writing.cancelled()) == (True, True)
    assert server.sql(name, "SELECT * FROM chores") == []


async def test_a_database_that_is_not_the_clusters_own_is_refused(open_as, server, tmp_path):
    await open_as("a", name := server.new_database()).take_over(nothing)
    with pytest.raises(Conflict, match="another cluster's database"):
        await open_as("b", name).take_over(nothing)
    with pytest.raises(Conflict, match="is empty, but this cluster has had"):
        await open_as("a", server.new_database()).take_over(nothing)
    with pytest.raises(Conflict, match="put `url` back"):
        open_database(Home(tmp_path / "a"), DatabaseConfig())
    Home(tmp_path / "b").database.touch()
    with pytest.raises(Conflict, match="dsec move-database"):
        await open_as("b", server.new_database()).take_over(nothing)
    with pytest.raises(StorageFailed, match='"nowhere" does not exist'):
        await open_as("c", "nowhere").take_over(nothing)
    latin = server.new_database("ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    with pytest.raises(Unsupported, match="encoding LATIN1"):
        await open_as("c", latin).take_over(nothing)


@pytest.mark.parametrize("url", ["postgresql://a:hunter2@b/c", "postgres://b/c?password=hunter2"])
def test_a_password_in_the_url_is_refused_and_not_repeated(tmp_path, url):
    (path := tmp_path / "dsec.toml").write_text(f'[database]\nurl = "{url}"')
    with pytest.raises(InvalidRequest, match="name a password_file") as refusal:
        load_config(path)
    assert "hunter2" not in str(refusal.value)


async def test_calls_that_wait_on_a_frozen_controller_go_to_its_standby(new_rig, server, tmp_path):
    store = f'[store]\nlocation = "{tmp_path}/store"\n'
    config = server.config(server.new_database(), takeover_s=scaled(2))
    primary, standby = await new_rig(store + config, as_process=True), Home(tmp_path / "standby")
    make_standby(primary.home, standby.path, None)
    standby.create()
    url = f"{standby.url}, {primary.home.url}"
    async with asyncio.TaskGroup() as group, aclosing(AsyncConnection(Endpoint(url, ""))) as one:
        serving = group.create_task(serve(standby))
        with Connection(url, "") as other:

            async def submit_with_both():
                blocking = asyncio.to_thread(other.call, api.SUBMIT, submission())
                replies = await asyncio.gather(one.call(api.SUBMIT, submission()), blocking)
                return sorted(reply.job_id for reply in replies)

            assert await submit_with_both() == [1, 2]
            primary.process.send_signal(signal.SIGSTOP)
            assert await submit_with_both() == [3, 4]
            primary.process.send_signal(signal.SIGCONT)

            async def stands_by():
                with suppress(aiohttp.ClientError):
                    return "stands by" in (await primary.call(api.HEALTH)).waiting

            await eventually(stands_by)
            assert primary.sql("SELECT count(*) FROM jobs") == [(4,)]
        serving.cancel()
