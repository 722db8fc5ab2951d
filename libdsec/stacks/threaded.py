"""Sends folders and finds logins for async callers, in a thread that ends when they give up."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dsec.api import Submission
from dsec.errors import DSecError
from dsec.spec import InteractiveSpec
from dsec.stacks import Credentials
from libdsec.control.merging import Merger
from libdsec.stacks.logins import find_logins, registries_of
from libdsec.stacks.sending import folders_of, send_stacks, with_uploads
from libdsec.stacks.uploads import Report, Warn, upload_folder
from libdsec.transport.blocking import Connection
from libdsec.transport.endpoint import Endpoint

_Result = TypeVar("_Result")
# The project that it is sent to, and its path.
_Folder = tuple[str | None, str]

# A credential helper is a program, too slow to run for each creation.
_LOGIN_KEPT_S = 10

_log = logging.getLogger("libdsec")


class StackSender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        # A burst on one folder lists it twice at most, and each call sees it as it was or newer.
        self._merger = Merger(self._upload_all)
        self._logins: dict[str, tuple[float, dict[str, Credentials]]] = {}

    async def aclose(self) -> None:
        await self._merger.aclose()

    async def submission(self, submission: Submission, warn: Warn) -> Submission:
        if not submission.spec.sealed:
            return submission
        return await self._in_thread(
            lambda connection, report: send_stacks(connection, submission, report, warn)
        )

    async def specs(self, specs: list[InteractiveSpec]) -> list[InteractiveSpec]:
        """The same, with an upload in the place of each folder."""
        if not folders_of(specs):
            return specs
        wanted = list(dict.fromkeys((s.project, f) for s in specs for f in folders_of([s])))
        found = await asyncio.gather(*(self._merger.ask(each, 0) for each in wanted))
        digests: dict[str | None, dict[str, str]] = defaultdict(dict)
        for (project, folder), answer in zip(wanted, found, strict=True):
            assert isinstance(answer, str)  # `ask` raises the others.
            digests[project][folder] = answer
        return [with_uploads(spec, digests[spec.project]) for spec in specs]

    async def logins(self, images: Iterable[str]) -> dict[str, Credentials]:
        logins: dict[str, Credentials] = {}
        for registry in registries_of(images):
            if registry not in self._logins or self._logins[registry][0] < time.monotonic():
                found = await asyncio.to_thread(find_logins, [registry], _log.warning)
                self._logins[registry] = time.monotonic() + _LOGIN_KEPT_S, found
            logins |= self._logins[registry][1]
        return logins

    async def _upload_all(self, folders: list[_Folder]) -> Sequence[str | DSecError]:
        def upload(connection: Connection, report: Report) -> list[str | DSecError]:
            answers: dict[_Folder, str | DSecError] = {}
            for folder in dict.fromkeys(folders):
                try:
                    answers[folder] = upload_folder(connection, *folder, report, _log.warning)
                except DSecError as error:
                    answers[folder] = error
            return [answers[folder] for folder in folders]

        return await self._in_thread(upload)

    async def _in_thread(self, work: Callable[[Connection, Report], _Result]) -> _Result:
        given_up = threading.Event()

        def report(*_: object) -> None:
            if given_up.is_set():
                raise asyncio.CancelledError

        def run() -> _Result:
            with Connection(self._endpoint.url, self._endpoint.token) as connection:
                return work(connection, report)

        try:
            return await asyncio.to_thread(run)
        finally:
            given_up.set()
