"""What each call does."""

import asyncio
from contextlib import nullcontext, suppress

from dsec import calls
from dsec.api import Guarding, RuleChange
from dsec.backends.agent.messages import Audience
from dsec.backends.agent.protocol import Agent
from dsec.dsecslurmd.attempt import Attempt
from dsec.dsecslurmd.desk import files
from dsec.dsecslurmd.desk.commands import Commands
from dsec.dsecslurmd.fncall.member import PoolAttempt
from dsec.errors import InvalidRequest

# A read that its caller has abandoned stays in the agent for no longer than this.
_POLL_S = 30


async def reach(attempt: Attempt, call: calls.AnyCall) -> None:
    """Wait until the sandbox has started, and if the call needs that, until it is awake."""
    await attempt.settled.wait()
    if attempt.has_rested and attempt.is_live and _wakes(attempt, call):
        with attempt.idleness:
            await attempt.rest().awake(lambda: _wakes(attempt, call))


def _wakes(attempt: Attempt, call: calls.AnyCall) -> bool:
    """Clients follow commands, and repeat calls, all by themselves. That undoes nobody's pause."""
    match call:
        case calls.History() | calls.Touch() | calls.Resize() | calls.Guard():
            return False
        case calls.FnCall() | calls.Build():
            return False  # Another worker may take it.
        case calls.WriteInput(key=calls.SCRIPT_KEY):
            return False
        case calls.Wait() | calls.ReadOutput():
            pass
        case calls.Run() | calls.Start() | calls.OpenShell() | calls.RunInShell() | calls.Http():
            if not (
                attempt.pause_cause in ("user", "preempted") and attempt.commands().knows(call.key)
            ):
                return True
        case _:
            return True
    # Idleness ends when somebody waits, who would otherwise wait for ever.
    return attempt.pause_cause in (None, "idle") and attempt.commands().is_unfinished(call.key)


async def perform(attempt: Attempt, call: calls.AnyCall) -> object:
    """After `reach`. The call's answer, or an `Answer` that holds it."""
    # A batch task's last output can be read for as long as its sandbox is there.
    if attempt.outcome and not (attempt.sandbox and isinstance(call, calls.ReadOutput)):
        raise attempt.ended_error()
    if isinstance(call, calls.Guard):
        return await guard(attempt, call.change)
    if isinstance(call, calls.FnCall | calls.Build):
        if not isinstance(attempt, PoolAttempt):
            raise InvalidRequest("this sandbox is no worker of a FnCall pool")
        with attempt.idleness:
            return await attempt.pool.serve(call)
    with nullcontext() if isinstance(call, calls.History) else attempt.idleness:
        if isinstance(call, calls.Touch):
            return float(attempt.paused_s)
        async with nullcontext() if attempt.outcome else attempt.faults.checked():
            return await _perform(attempt.commands(), call)


async def guard(attempt: Attempt, change: RuleChange | None) -> Guarding:
    await attempt.settled.wait()
    if attempt.outcome:
        raise attempt.ended_error()
    async with attempt.faults.checked():
        if change:
            with attempt.idleness:
                # A change that has begun is seen through, even if its caller leaves.
                await asyncio.shield(attempt.guard.change(change))
        return await attempt.guard.report()


async def _perform(commands: Commands, call: calls.AnyCall) -> object:
    setting = commands.setting
    agent = setting.sandbox.agent
    match call:
        case calls.Run():
            return await commands.run(call)
        case calls.RunInShell():
            return await commands.run_in_shell(call)
        case calls.Start():
            return await commands.start(call)
        case calls.OpenShell():
            return await commands.open_shell(call)
        case calls.Http():
            return await commands.request(call)
        case calls.Connect():
            return await commands.connect(call)
        case calls.Screenshot():
            return await setting.screen().screenshot()
        case calls.Input():
            return await commands.send_input(call)
        case calls.Kill():
            await commands.kill(call.key)
        case calls.History():
            return commands.book.history(call.after)
        case calls.WriteEntries():
            async with commands.writing:
                for entry in call.entries:
                    await files.write_entry(setting, entry)
        case calls.ReadFile():
            return await files.read_file(setting, call)
        case calls.Stat():
            return await files.stat_entry(setting, call)
        case calls.ListFolder():
            return await files.list_folder(setting, call)
        case (
            calls.Wait() | calls.ReadOutput() | calls.WriteInput() | calls.Signal() | calls.Resize()
        ):
            await commands.launched(call.key)
            return await _steer(commands, agent, call)
    return None


async def _steer(
    commands: Commands,
    agent: Agent,
    call: calls.Wait | calls.ReadOutput | calls.WriteInput | calls.Signal | calls.Resize,
) -> object:
    match call:
        case calls.Wait():
            for stream in call.unread:
                agent.give_up_reading(call.key, stream)
            return await commands.wait(call.key)
        case calls.ReadOutput():
            return await _read_output(commands, agent, call)
        case calls.WriteInput():
            try:
                return await agent.write_input(call.key, call.offset, call.data, call.close)
            except ProcessLookupError:
                await commands.wait(call.key)
                return call.offset + len(call.data)
            except OSError as error:
                raise InvalidRequest(f"can't write at {call.offset}: {error.strerror}") from None
        case calls.Signal():
            agent.signal(call.key, call.number, Audience.GROUP, call.serial)
        case calls.Resize():
            agent.resize(call.key, call.terminal)
    return None


async def _read_output(commands: Commands, agent: Agent, call: calls.ReadOutput) -> calls.Chunk:
    with suppress(ProcessLookupError):
        while True:
            chunk = await agent.read_output(call.key, call.stream, call.offset, _POLL_S, True)
            if chunk.data or chunk.end:
                return calls.Chunk(offset=chunk.offset, data=chunk.data, end=chunk.end)
    # The command has ended, and what was unread is in its result.
    result = await commands.result(call.key)
    output = result.stdout if call.stream == "stdout" else result.stderr
    lost_bytes, offset = output.total_bytes - len(output.data), min(call.offset, output.total_bytes)
    if offset < output.head_bytes:
        data = output.data[offset : min(offset + calls.CHUNK_BYTES, output.head_bytes)]
    else:
        offset = max(offset, output.head_bytes + lost_bytes)
        data = output.data[offset - lost_bytes : offset - lost_bytes + calls.CHUNK_BYTES]
    return calls.Chunk(offset=offset, data=data, end=offset + len(data) == output.total_bytes)
