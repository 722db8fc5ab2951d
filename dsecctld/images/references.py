"""Asks registries what their tags stand for: many at a time, and each once however many ask."""

import asyncio
from collections import Counter
from collections.abc import Collection, Mapping

from dsec.dsecctld.controller import Controller
from dsec.errors import DSecError, LimitExceeded, NotFound, Unavailable
from dsec.registry.client import resolve
from dsec.registry.reference import Reference, parse_reference
from dsec.stacks import Credentials, FromRegistry

# Of one request, which waits for all of them.
MAX_REFERENCES = 20_000
_AT_ONCE = 32
# A registry that fails so often in a row is down, and is not waited for once for each image.
_FAILURES_IN_A_ROW = 32


async def resolve_all(
    ctl: Controller, texts: Collection[str], credentials: Mapping[str, Credentials]
) -> dict[str, FromRegistry | DSecError]:
    if len(texts) > MAX_REFERENCES:
        raise LimitExceeded(
            f"the request has {len(texts):,} images that are not imported yet, and the limit is"
            f" {MAX_REFERENCES:,}; split it into several"
        )
    found: dict[str, FromRegistry | DSecError] = {}
    failures = Counter[str]()
    last_failure: dict[str, Unavailable] = {}
    left = iter(texts)

    async def one(text: str) -> FromRegistry:
        reference = parse_reference(text)
        registry = reference.registry
        if (allowed := ctl.config.registry.allowed) is not None and registry not in allowed:
            raise NotFound(f"this cluster imports none from {registry} (registry.allowed)")
        if failures[registry] >= _FAILURES_IN_A_ROW:
            raise NotFound(
                f"{registry} fails for one image after another: {last_failure[registry]}"
            )
        answer = await _resolve_once(ctl, reference, credentials.get(registry))
        if isinstance(answer, Unavailable):
            failures[registry] += 1
            last_failure[registry] = answer
            # The registry has been tried again already. A client would take it for the controller.
            raise NotFound(str(answer))
        failures[registry] = 0
        if isinstance(answer, Exception):
            raise answer
        return answer

    async def work() -> None:
        for text in left:
            try:
                found[text] = await one(text)
            except DSecError as error:
                found[text] = error

    async with asyncio.TaskGroup() as group:
        for _ in range(min(_AT_ONCE, len(texts))):
            group.create_task(work())
    return found


async def _resolve_once(
    ctl: Controller, reference: Reference, login: Credentials | None
) -> FromRegistry | Exception:
    """An answer is shared only among those with the same login, since it grants the image."""
    resolving, key = ctl.catalog.resolving, (str(reference), login)
    if key in resolving:
        return await asyncio.shield(resolving[key])
    shared = resolving[key] = asyncio.get_running_loop().create_future()
    answer: FromRegistry | Exception = Unavailable(f"{reference}: the look-up was cut short")
    try:
        async with ctl.catalog.resolvers:
            answer = await resolve(reference, login, ctl.config.registry)
    except DSecError as error:
        answer = error
    finally:
        del resolving[key]
        shared.set_result(answer)
    return answer
