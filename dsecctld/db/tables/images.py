"""Names, builds and uploads."""

from sqlalchemy import BigInteger, Double, Index
from sqlmodel import Field, SQLModel

from dsec.dsecctld.db.tables.columns import NEVER_REUSED, SERIAL, index_of_open


class NameRow(SQLModel, table=True):
    """An image, a workspace or a toolkit, whose layers are all in the store."""

    __tablename__ = "names"
    __table_args__ = (Index("names_by_task", "task"),)

    name: str = Field(primary_key=True)
    # See `images.spaces`.
    project: str = Field(primary_key=True)
    owner: str = Field(primary_key=True)
    # Who gave it.
    user_name: str
    shared_from: str | None
    kind: str
    source: str
    stack: bytes
    created_at: float = Field(sa_type=Double)
    # These are a snapshot's: its task's id, whether the sandbox asked for it, and its `Dropped`.
    task: str | None
    by_itself: bool
    dropped: bytes | None
    # Set where the name is only a reference.
    expires_at: float | None = Field(sa_type=Double)


class BuildRow(SQLModel, table=True):
    """Once it has ended it has a stack, a file or an error. gc deletes it before its layers."""

    __tablename__ = "builds"
    __table_args__ = (
        Index("builds_by_work", "work_key"),
        index_of_open("open_builds", "id"),
        NEVER_REUSED,
    )

    id: int = Field(primary_key=True, sa_type=SERIAL)
    work_key: str
    work: bytes
    had_login: bool
    # The last that it was given to, and when it was first given to one.
    node: str | None
    started_at: float | None = Field(sa_type=Double)
    ended_at: float | None = Field(sa_type=Double)
    stack: bytes | None
    file: str | None
    error: str | None
    warning: str | None


class BuildUserRow(SQLModel, table=True):
    """A user who asked for the build, and so may follow it and read its file."""

    __tablename__ = "build_users"

    build_id: int = Field(primary_key=True, foreign_key="builds.id", sa_type=BigInteger)
    user_name: str = Field(primary_key=True)
    project: str = Field(primary_key=True)
    # Why they got no name for it, though it was built.
    refusal: str | None


class ImportRow(SQLModel, table=True):
    """A name that a build under way will give. Whatever gives that name meanwhile deletes it."""

    __tablename__ = "imports"
    __table_args__ = (Index("imports_by_build", "build_id"),)

    name: str = Field(primary_key=True)
    project: str = Field(primary_key=True)
    owner: str = Field(primary_key=True)
    user_name: str
    build_id: int = Field(foreign_key="builds.id", sa_type=BigInteger)
    kind: str
    source: str
    created_at: float = Field(sa_type=Double)


class UploadRow(SQLModel, table=True):
    """The user has sent this archive to the project, so knowing its digest is not all they have."""

    __tablename__ = "uploads"

    digest: str = Field(primary_key=True)
    user_name: str = Field(primary_key=True)
    project: str = Field(primary_key=True)
    size_bytes: int = Field(sa_type=BigInteger)
    # Until then it is kept for its own sake. None once it has been used.
    fresh_until: float | None = Field(sa_type=Double)


names = SQLModel.metadata.tables["names"]
builds = SQLModel.metadata.tables["builds"]
build_users = SQLModel.metadata.tables["build_users"]
imports = SQLModel.metadata.tables["imports"]
uploads = SQLModel.metadata.tables["uploads"]
