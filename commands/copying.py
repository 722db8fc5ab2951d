"""The half of `dcp` that reaches live sandboxes, and so needs the client and an event loop."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from dsec import api
from dsec.commands.asking import ask, wait_notice
from dsec.commands.entry import complain
from dsec.commands.selection import parse_ids
from libdsec import DSecClient, Sandbox

_Value = TypeVar("_Value")


def upload(source: str, task_id: str, destination: str) -> None:
    _in_sandbox(task_id, lambda sandbox: sandbox.upload(source, destination))


def download(task_id: str, source: str, destination: str, max_bytes: int, max_entries: int) -> None:
    limits = {"max_bytes": max_bytes, "max_entries": max_entries}
    _in_sandbox(task_id, lambda sandbox: sandbox.download(source, destination, **limits))


def read_file(task_id: str, source: str, max_bytes: int) -> bytes:
    return _in_sandbox(task_id, lambda sandbox: sandbox.read_file(source, max_bytes=max_bytes))


def _in_sandbox(task_id: str, work: Callable[[Sandbox], Awaitable[_Value]]) -> _Value:
    async def attached() -> _Value:
        async with DSecClient() as client:
            return await work(await client.attach(task_id))

    found = ask(api.SANDBOXES, api.SandboxQuery(ids=parse_ids([task_id])))
    if len(found.sandboxes) == 1 and (notice := wait_notice(found.sandboxes[0])):
        complain("dcp", notice)
    return asyncio.run(attached())
