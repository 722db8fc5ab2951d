"""The HTTP/JSON API under /v1: each route, with what it takes and what it gives.

Daemons and clients both work from these declarations. A GET carries its request in the query
string and a POST as JSON; a `{field}` in the path is taken from the request. Every POST carries
an `Idempotency-Key` header, and acts once however often it is sent. A PUT carries its request
as a GET does, and raw bytes as its body, with a `Content-Length`; sending it again does no harm.
"""

# ruff: noqa: F403
from dsec.api.base import *
from dsec.api.dashboard import *
from dsec.api.enrolment import *
from dsec.api.images import *
from dsec.api.jobs import *
from dsec.api.monitoring import *
from dsec.api.nodes import *
from dsec.api.projects import *
from dsec.api.rules import *
from dsec.api.sandboxes import *
from dsec.api.schedules import *
