"""The tables. Times are seconds since the epoch, and blobs are MessagePack unless they say.

A waiting task has no row of its own: it is an index of its job that has neither a final row in
`tasks` nor an open one in `attempts`. A change here needs a migration.
"""

# ruff: noqa: F403
from sqlmodel import SQLModel

from dsec.dsecctld.db.tables.burst import *
from dsec.dsecctld.db.tables.enrolments import *
from dsec.dsecctld.db.tables.images import *
from dsec.dsecctld.db.tables.projects import *
from dsec.dsecctld.db.tables.queue import *
from dsec.dsecctld.db.tables.schedules import *

metadata = SQLModel.metadata
