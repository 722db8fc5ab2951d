"""The dashboard's listener and routes. It opens when a user first asks for a link."""

import asyncio
import logging
import ssl
import time
import zlib
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from aiohttp import web

from dsec import api
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.dashboard import charts, jobs, logins, tasks
from dsec.dsecctld.identity import Caller
from dsec.dsecctld.nodes import list_nodes
from dsec.dsecctld.timers.chores import done_until, mark_done
from dsec.errors import DSecError, Unauthenticated, Unsupported
from dsec.serving import add_route, bearer_token, new_app, serving

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # With no trusted types, the browser itself refuses to turn any text into markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# Below the ports that the kernel hands out.
_PORTS = range(20_000, 30_000)
_CHORE = "dashboard"

log = logging.getLogger(__name__)


async def run_dashboard(ctl: Controller) -> None:
    """Pages that are open come back by themselves after a restart."""
    async with ctl.dashboard.listener:
        if ctl.config.dashboard.listen or time.time() < (await done_until(ctl, _CHORE) or 0):
            try:
                await _open(ctl)
            except DSecError as error:
                log.warning("%s", error)
        await charts.keep_samples(ctl)


async def make_link(ctl: Controller, caller: Caller, request: api.Nothing) -> api.DashboardLink:
    await _open(ctl)
    code, expires_at = logins.new_link(ctl, caller)
    # The dashboard is most wanted when the database can't be written.
    if not ctl.journal.failure:
        await mark_done(ctl, _CHORE, expires_at + logins.LOGIN_S)
    base = ctl.config.dashboard.url.rstrip("/") or ctl.dashboard.url
    return api.DashboardLink(
        url=f"{base}/login?code={code}", expires_at=datetime.fromtimestamp(expires_at, UTC)
    )


async def _open(ctl: Controller) -> None:
    state, settings = ctl.dashboard, ctl.config.dashboard
    # A cluster keeps to one port where it can, for bookmarks and tunnels.
    usual = f"127.0.0.1:{_PORTS[zlib.crc32(ctl.cluster_id.encode()) % len(_PORTS)]}"
    async with state.opening:
        for listen in [settings.listen] if settings.listen else [usual, "127.0.0.1:0"]:
            try:
                if not state.url:
                    app, tls = await asyncio.to_thread(lambda: (build_app(ctl), _tls(ctl)))
                    state.url = await state.listener.enter_async_context(
                        serving(app, None, listen, tls)
                    )
                return
            except OSError as error:
                cause = f"{listen}: {error}"
    raise Unsupported(f"can't serve the dashboard at {cause}; see [dashboard] in dsec.toml")


def _tls(ctl: Controller) -> ssl.SSLContext | None:
    settings = ctl.config.dashboard
    if not settings.certificate_file:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    files = (settings.certificate_file, settings.key_file or settings.certificate_file)
    # With no password given, OpenSSL would ask the terminal for one.
    context.load_cert_chain(ctl.home.path / files[0], ctl.home.path / files[1], password="")
    return context


def build_app(ctl: Controller) -> web.Application:
    app = new_app(1)  # No route reads a body.
    files = {path.name: path.read_text() for path in _STATIC.iterdir() if path.suffix in _TYPES}
    cookie = f"dsec-{ctl.cluster_id}"

    def serve(
        route: api.Route[api.Request, api.Reply],
        handle: Callable[[Controller, Caller, api.Request], Awaitable[api.Reply]],
    ) -> None:
        add_route(
            app,
            route,
            lambda http: logins.check(ctl, "key", bearer_token(http)),
            partial(handle, ctl),
        )

    async def file(http: web.Request) -> web.Response:
        name = http.match_info.get("name", "index.html")
        try:
            logins.check(ctl, "cookie", http.cookies.get(cookie, ""))
        except DSecError as error:
            return _refusal(error)
        if name not in files:
            raise web.HTTPNotFound
        return web.Response(text=files[name], content_type=_TYPES[Path(name).suffix])

    async def log_in(http: web.Request) -> web.Response:
        try:
            login = logins.redeem(ctl, http.query.get("code", ""))
        except Unauthenticated as error:
            # The browser that has used the link may well open it again.
            page = await file(http)
            return page if page.status == 200 else _refusal(error)
        key = f'name="key" content="{logins.sign(ctl, "key", login)}"'
        page = web.Response(
            text=files["index.html"].replace('name="key" content=""', key), content_type="text/html"
        )
        page.set_cookie(
            cookie,
            logins.sign(ctl, "cookie", login),
            max_age=logins.LOGIN_S,
            httponly=True,
            samesite="Lax",
            secure=http.secure or None,
        )
        return page

    async def add_headers(http: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    app.on_response_prepare.append(add_headers)
    app.router.add_get("/", file)
    app.router.add_get("/static/{name}", file)
    app.router.add_get("/login", log_in, allow_head=False)
    serve(jobs.VIEWER, jobs.show_viewer)
    serve(jobs.QUEUE, jobs.show_queue)
    serve(jobs.ENDED, jobs.list_ended)
    serve(jobs.JOB, jobs.show_job)
    serve(tasks.MAP, tasks.show_map)
    serve(tasks.TASKS, tasks.list_some)
    serve(tasks.TASK, tasks.show_one)
    serve(tasks.OUTPUT, tasks.relay_output)
    serve(charts.CHARTS, charts.show_charts)
    serve(api.Route("GET", "/data/nodes", api.Nothing, list[api.NodeInfo]), list_nodes)
    return app


def _refusal(error: DSecError) -> web.Response:
    return web.Response(text=f"DSec: {error}\n", status=error.http_status)
