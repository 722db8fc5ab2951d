"""Nodes and ingresses on other hosts."""

from sqlalchemy import Double
from sqlmodel import Field, SQLModel


class EnrolmentRow(SQLModel, table=True):
    """A certificate counts only while it has a row."""

    __tablename__ = "enrolments"

    name: str = Field(primary_key=True)
    kind: str
    fingerprint: str
    enrolled_at: float = Field(sa_type=Double)


enrolments = SQLModel.metadata.tables["enrolments"]
