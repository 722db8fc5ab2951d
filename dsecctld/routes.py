"""Which function serves each route, and which scope its caller needs."""

from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from dsec import api, link
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.create import create
from dsec.dsecctld.dashboard.server import make_link
from dsec.dsecctld.drain import drain
from dsec.dsecctld.enrolment import brief, enrol, list_enrolments, revoke_enrolments
from dsec.dsecctld.history import list_tasks, show_task
from dsec.dsecctld.idempotency import once
from dsec.dsecctld.identity import Caller, Scope, identify
from dsec.dsecctld.images.browse import list_images, remove, show_image
from dsec.dsecctld.images.builds import read_built_file, show_build
from dsec.dsecctld.images.gc import collect_garbage
from dsec.dsecctld.images.imports import diff, export, import_image
from dsec.dsecctld.images.sharing import share
from dsec.dsecctld.images.snapshots import snapshot
from dsec.dsecctld.images.uploads import show_upload, upload
from dsec.dsecctld.links import serve_link
from dsec.dsecctld.listing import list_queue
from dsec.dsecctld.monitoring import add_monitoring
from dsec.dsecctld.nodes import list_nodes, list_partitions, list_qos, show_site
from dsec.dsecctld.output import read_collected, read_output
from dsec.dsecctld.progress import list_results, show_job, show_progress
from dsec.dsecctld.projects.editing import create_project, set_default, set_project
from dsec.dsecctld.projects.listing import list_projects
from dsec.dsecctld.projects.members import set_members
from dsec.dsecctld.projects.removal import remove_project
from dsec.dsecctld.quiesce import quiesce
from dsec.dsecctld.sandboxes import list_sandboxes, wait_for_ready
from dsec.dsecctld.steer import steer
from dsec.dsecctld.submit import submit
from dsec.dsecctld.timers.schedules import add_schedule, list_schedules, remove_schedule
from dsec.dsecctld.tokens import issue_token, list_tokens, revoke_tokens
from dsec.dsecctld.update import update
from dsec.serving import add_put_route, add_route, new_app


def build_app(ctl: Controller) -> web.Application:
    app = new_app(ctl.config.limits.request_bytes)

    def serve(
        route: api.Route[api.Request, api.Reply],
        handle: Callable[
            [Controller, Caller, api.Request], Awaitable[api.Reply | web.StreamResponse]
        ],
        scope: Scope = Scope.JOBS,
    ) -> None:
        add_route(app, route, partial(identify, ctl.tokens, scope), partial(handle, ctl))

    async def node_link(http: web.Request) -> web.StreamResponse:
        return await serve_link(ctl, identify(ctl.tokens, Scope.NODE, http).identity, http)

    add_monitoring(app, ctl)
    serve(api.SUBMIT, once(submit, api.Submitted))
    serve(api.JOB, show_job)
    serve(api.UPDATE, once(update, api.Nothing))
    serve(api.PROGRESS, show_progress)
    serve(api.RESULTS, list_results)
    serve(api.TASK, show_task)
    serve(api.OUTPUT, read_output)
    serve(api.COLLECTED, read_collected)
    serve(api.QUEUE, list_queue)
    serve(api.TASKS, list_tasks)
    serve(api.STEER, once(steer, api.Steered))
    serve(api.CREATE, once(create, list[api.Created]))
    serve(api.SANDBOXES, list_sandboxes)
    serve(api.READY, wait_for_ready)
    serve(api.PROJECTS, list_projects)
    serve(api.CREATE_PROJECT, once(create_project, api.Nothing))
    serve(api.SET_PROJECT, once(set_project, api.Nothing))
    serve(api.REMOVE_PROJECT, once(remove_project, api.Nothing))
    serve(api.SET_MEMBERS, once(set_members, api.MembersSet))
    serve(api.SET_DEFAULT_PROJECT, once(set_default, api.Nothing))
    serve(api.TOKENS, list_tokens)
    serve(api.ISSUE_TOKEN, once(issue_token, api.TokenInfo))
    serve(api.REVOKE_TOKENS, once(revoke_tokens, list[api.TokenInfo]))
    serve(api.NODES, list_nodes)
    serve(api.PARTITIONS, list_partitions)
    serve(api.QOS, list_qos)
    serve(api.SITE, show_site)
    serve(api.DASHBOARD_LINK, make_link)
    serve(api.DRAIN, once(drain, api.Nothing), Scope.ADMIN)
    serve(api.QUIESCE, quiesce, Scope.ADMIN)
    serve(api.ENROL, once(enrol, api.Enrolled), Scope.ADMIN)
    serve(api.ENROLMENTS, list_enrolments, Scope.ADMIN)
    serve(api.REVOKE_ENROLMENTS, once(revoke_enrolments, api.Nothing), Scope.ADMIN)
    serve(api.BRIEFING, brief, Scope.NODE)
    serve(api.UPLOADED, show_upload)
    add_put_route(app, api.UPLOAD, partial(identify, ctl.tokens, Scope.JOBS), partial(upload, ctl))
    serve(api.IMPORT, once(import_image, api.BuildInfo))
    serve(api.IMAGES, list_images)
    serve(api.IMAGE, show_image)
    serve(api.REMOVE, once(remove, api.Nothing))
    serve(api.SHARE, once(share, api.Nothing))
    serve(api.DIFF, once(diff, api.BuildInfo))
    serve(api.EXPORT, once(export, api.BuildInfo))
    serve(api.GC, collect_garbage, Scope.ADMIN)
    serve(api.BUILD, show_build)
    serve(api.BUILT_FILE, read_built_file)
    serve(api.SNAPSHOT, once(snapshot, api.SnapshotInfo))
    serve(api.ADD_SCHEDULE, once(add_schedule, api.ScheduleInfo))
    serve(api.SCHEDULES, list_schedules)
    serve(api.REMOVE_SCHEDULE, once(remove_schedule, api.Nothing))
    app.router.add_get(link.PATH, node_link)
    return app
