"""Projects and tokens."""

from sqlalchemy import BigInteger, Double
from sqlmodel import Field, SQLModel


class ProjectRow(SQLModel, table=True):
    """`default` has a row only once it has been changed."""

    __tablename__ = "projects"

    name: str = Field(primary_key=True)
    description: str
    shares: int
    quota: bytes
    qos: bytes
    created_at: float = Field(sa_type=Double)


class MemberRow(SQLModel, table=True):
    __tablename__ = "members"

    project: str = Field(primary_key=True)
    user_name: str = Field(primary_key=True)
    role: str


class DefaultProjectRow(SQLModel, table=True):
    __tablename__ = "default_projects"

    user_name: str = Field(primary_key=True)
    project: str


class TokenRow(SQLModel, table=True):
    """One that has ended is kept for as long as its tickets could last."""

    __tablename__ = "tokens"

    sha256: str = Field(primary_key=True)
    user_name: str
    # The holder's Unix account, if there is one.
    uid: int | None = Field(sa_type=BigInteger)
    # Separated by spaces.
    scopes: str
    comment: str | None
    created_at: float = Field(sa_type=Double)
    project: str | None
    # The hash of the token with which it was issued.
    parent: str | None
    expires_at: float | None = Field(sa_type=Double)
    revoked_at: float | None = Field(sa_type=Double)


projects = SQLModel.metadata.tables["projects"]
members = SQLModel.metadata.tables["members"]
default_projects = SQLModel.metadata.tables["default_projects"]
tokens = SQLModel.metadata.tables["tokens"]
