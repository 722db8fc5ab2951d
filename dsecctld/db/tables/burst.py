"""The nodes that the controller has started, and has yet to give back."""

from sqlmodel import Field, SQLModel


class BurstNodeRow(SQLModel, table=True):
    __tablename__ = "burst_nodes"

    node: str = Field(primary_key=True)
    launch_id: str
    pool_name: str
    # The pool's settings at the time.
    pool: bytes


burst_nodes = SQLModel.metadata.tables["burst_nodes"]
