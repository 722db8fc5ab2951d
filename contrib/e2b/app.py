"""Which function serves each route. Any other is refused by its name."""

from collections.abc import Awaitable, Callable

from aiohttp import web

from dsec.contrib.e2b import files, processes, sandboxes, wire
from dsec.contrib.e2b.guests import Gateway
from dsec.serving import json_response
from libdsec import DSecError

_Handler = Callable[[Gateway, web.Request], Awaitable[web.StreamResponse]]


async def _refuse(gateway: Gateway, http: web.Request) -> web.StreamResponse:
    raise wire.unsupported(f"{http.method} {http.path}")


_ROUTES: dict[str, _Handler] = {
    "POST /sandboxes": sandboxes.create,
    "POST /v2/sandboxes": sandboxes.create,
    "GET /v2/sandboxes": sandboxes.list_sandboxes,
    "GET /sandboxes/metrics": _refuse,
    "GET /sandboxes/{id}": sandboxes.show,
    "DELETE /sandboxes/{id}": sandboxes.kill,
    "POST /sandboxes/{id}/connect": sandboxes.connect,
    "POST /v2/sandboxes/{id}/connect": sandboxes.connect,
    "POST /sandboxes/{id}/timeout": sandboxes.set_timeout,
    "POST /sandboxes/{id}/pause": sandboxes.pause,
    "POST /sandboxes/{id}/snapshots": sandboxes.snapshot,
    "GET /health": sandboxes.health,
    "GET /files": files.download,
    "POST /files": files.upload,
    "POST /filesystem.Filesystem/Stat": files.stat,
    "POST /filesystem.Filesystem/ListDir": files.list_folder,
    "POST /filesystem.Filesystem/MakeDir": files.make_folder,
    "POST /filesystem.Filesystem/Move": files.move,
    "POST /filesystem.Filesystem/Remove": files.remove,
    "POST /process.Process/Start": processes.start,
    "POST /process.Process/Connect": processes.connect,
    "POST /process.Process/List": processes.list_processes,
    "POST /process.Process/SendInput": processes.send_input,
    "POST /process.Process/StreamInput": processes.stream_input,
    "POST /process.Process/CloseStdin": processes.close_stdin,
    "POST /process.Process/SendSignal": processes.send_signal,
    "POST /process.Process/Update": processes.update,
    "* /{path:.*}": _refuse,
}


def build_app(gateway: Gateway) -> web.Application:
    app = web.Application(client_max_size=wire.MAX_MESSAGE_BYTES)

    def add(method: str, path: str, handle: _Handler) -> None:
        async def respond(http: web.Request) -> web.StreamResponse:
            try:
                return await handle(gateway, http)
            except (DSecError, OSError) as error:
                return await _as_response(http, error)

        app.router.add_route(method, path, respond)

    for route, handle in _ROUTES.items():
        method, path = route.split()
        add(method, path, handle)
    return app


async def _as_response(http: web.Request, error: DSecError | OSError) -> web.StreamResponse:
    status, text = wire.describe(error, inside="E2b-Sandbox-Id" in http.headers)
    if isinstance(error, ConnectionError) and not isinstance(error, DSecError):
        return web.Response(status=400)  # The client has left.
    if http.content_type == wire.STREAM_TYPE:
        await (replies := wire.Replies()).response.prepare(http)
        return await replies.end(wire.connect_error(status, text))
    if "Connect-Protocol-Version" in http.headers:
        return json_response(wire.connect_error(status, text), status)
    return json_response({"code": status, "message": text}, status)
