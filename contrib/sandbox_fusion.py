"""SandboxFusion's `POST /run_code`, on FnCall: `python -m dsec.contrib.sandbox_fusion`."""

import base64
import binascii
from dataclasses import replace
from typing import Annotated, Any

import click
import msgspec
from aiohttp import web

from dsec.commands.entry import command
from dsec.contrib.gateway import Clients, decode, listen_option, serve
from dsec.daemon import run_daemon
from dsec.serving import json_response
from dsec.units import MIB
from libdsec import (
    CommandResult,
    DSecError,
    DSecFnCallArgs,
    InvalidRequest,
    LimitExceeded,
    Unsupported,
)

# A FnCall's 12M, in base64.
_MAX_REQUEST_BYTES = 16 * MIB
# verl sends a request again only after this status. Any other failure counts as a wrong answer.
_TRY_AGAIN = 504
_COMPILED = ("c", "cpp")
_HOW_TO_LOG_IN = "put it in the URL, as in http://dsec:TOKEN@HOST:PORT"


class RunCode(msgspec.Struct, kw_only=True):
    code: str
    language: str
    stdin: str | None = None
    run_timeout: Annotated[float, msgspec.Meta(gt=0)] = 10
    # Not above zero is the gateway's own.
    memory_limit_mb: float | None = msgspec.field(default=None, name="memory_limit_MB")
    # In base64.
    files: dict[str, str | None] = {}
    fetch_files: list[str] = []


def build_app(clients: Clients, pool: DSecFnCallArgs) -> web.Application:
    async def run_code(http: web.Request) -> web.Response:
        try:
            client = await clients.of(_token(http), _HOW_TO_LOG_IN)
            request = decode(await _body(http), RunCode)
            result = await client.call(_call(request, pool))
        except DSecError as error:
            if error.http_status in (400, 401, 403, 404, 413, 422):
                return json_response({"detail": str(error)}, error.http_status)
            return json_response(_reply("SandboxError", message=str(error)), _TRY_AGAIN)
        return json_response(_judged(request, result))

    async def ping(http: web.Request) -> web.Response:
        return json_response("pong")

    async def refuse(http: web.Request) -> web.Response:
        detail = f"{http.method} {http.path} is not supported; DSec serves POST /run_code"
        return json_response({"detail": detail}, 501)

    app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
    app.router.add_post("/run_code", run_code)
    app.router.add_get("/v1/ping", ping)
    app.router.add_route("*", "/{path:.*}", refuse)
    return app


def _token(http: web.Request) -> str:
    """Its clients set no header, but their HTTP libraries send a URL's password."""
    scheme, _, value = http.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return value if scheme.lower() == "bearer" else ""
    return _from_base64("the Authorization header", value).decode("latin-1").partition(":")[2]


async def _body(http: web.Request) -> bytes:
    try:
        return await http.read()
    except web.HTTPRequestEntityTooLarge:
        raise LimitExceeded(f"a request may be {_MAX_REQUEST_BYTES // MIB}M at most") from None


def _call(request: RunCode, pool: DSecFnCallArgs) -> DSecFnCallArgs:
    if request.fetch_files:
        raise Unsupported("fetch_files is not supported, since a FnCall keeps no file; print it")
    files = {
        path: _from_base64(f"files[{path!r}]", text)
        for path, text in request.files.items()
        if text is not None
    }
    memory_mb = request.memory_limit_mb or 0
    return replace(
        pool,
        code=request.code,
        language=request.language,
        stdin=request.stdin or "",
        files=files,
        timeout=request.run_timeout,
        memory_limit_mb=memory_mb if memory_mb > 0 else pool.memory_limit_mb,
    )


def _from_base64(what: str, text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError):
        raise InvalidRequest(f"{what} is not base64") from None


def _judged(request: RunCode, result: CommandResult) -> dict[str, Any]:
    step = {
        "status": "TimeLimitExceeded" if result.timed_out else "Finished",
        "execution_time": result.duration,
        "return_code": None if result.timed_out else result.exit_code,
        "stdout": result.stdout,
        "stderr": result.stderr,
    }
    if result.compile_failed:
        return _reply("Failed", compile_result=step)
    notes = {"it ran out of memory": result.oom_killed, "its output was cut": result.truncated}
    compiled = {"status": "Finished", "return_code": 0, "stdout": "", "stderr": ""}
    return _reply(
        "Failed" if result.exit_code or result.timed_out else "Success",
        message="; ".join(note for note, applies in notes.items() if applies),
        compile_result=compiled if request.language in _COMPILED else None,
        run_result=step,
    )


def _reply(status: str, **fields: object) -> dict[str, Any]:
    empty = {"message": "", "compile_result": None, "run_result": None, "executor_pod_name": None}
    return {"status": status, **empty, "files": {}, **fields}


@command("python -m dsec.contrib.sandbox_fusion")
@listen_option("127.0.0.1:8080")
@click.option("--image", default="host", show_default=True, help="The image of the workers.")
@click.option("--preload", default="", metavar="MODULE,...", help="Python modules to load ahead.")
@click.option(
    "--latency-class",
    type=click.Choice(["be", "ls"]),
    default="be",
    help="With ls, other sandboxes can't make a program miss its time limit.",
)
def main(listen: str, image: str, preload: str, latency_class: Any) -> None:
    """Serve SandboxFusion's POST /run_code on the cluster that the commands would use.

    Example: python -m dsec.contrib.sandbox_fusion --image python:3.12
    """
    pool = DSecFnCallArgs(container_image=image, preload=preload, latency_class=latency_class)

    async def run() -> None:
        clients = Clients()
        try:
            await serve(build_app(clients, pool), listen)
        finally:
            await clients.close()

    run_daemon("sandbox_fusion", run)


if __name__ == "__main__":
    main()
