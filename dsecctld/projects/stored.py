"""Projects to and from their rows."""

from msgspec import msgpack
from sqlalchemy import Connection

from dsec.api import Quota
from dsec.dsecctld.db import tables
from dsec.dsecctld.db.bulk import upsert
from dsec.dsecctld.projects.tree import Project, Projects

_SETTINGS = "description shares quota qos"
_SET_PROJECT = upsert(tables.projects, f"name created_at {_SETTINGS}", updated=_SETTINGS)


def load_projects(connection: Connection) -> Projects:
    projects = Projects()
    for row in connection.execute(tables.projects.select()):
        projects.by_name[row.name] = Project(
            name=row.name,
            description=row.description,
            shares=row.shares,
            quota=msgpack.decode(row.quota, type=Quota),
            qos=msgpack.decode(row.qos, type=tuple[str, ...]),
            created_at=row.created_at,
        )
    for row in connection.execute(tables.members.select()):
        projects.by_name[row.project].members[row.user_name] = row.role
    for row in connection.execute(tables.default_projects.select()):
        projects.defaults[row.user_name] = row.project
    projects.index_managers()
    return projects


def save_project(connection: Connection, project: Project) -> None:
    """All but its members."""
    row = {
        "name": project.name,
        "description": project.description,
        "shares": project.shares,
        "quota": msgpack.encode(project.quota),
        "qos": msgpack.encode(project.qos),
        "created_at": project.created_at,
    }
    connection.execute(_SET_PROJECT, row)
