"""Each time that a controller takes over is an epoch. Database and nodes obey only the latest."""

import secrets

from sqlalchemy import Connection, inspect, select

from dsec.dsecctld.db.migrations import upgrade
from dsec.dsecctld.db.tables import cluster


def new_cluster_id() -> str:
    return secrets.token_hex(16)


def stored_cluster_id(connection: Connection) -> str | None:
    """None where no controller has run."""
    if not inspect(connection).has_table(cluster.name):
        return None
    cluster_id: str | None = connection.scalar(select(cluster.c.id))
    return cluster_id


def begin_epoch(connection: Connection, first_id: str) -> int:
    """It makes or upgrades the tables too. A new cluster gets `first_id`."""
    upgrade(connection)
    if not connection.execute(cluster.update().values(epoch=cluster.c.epoch + 1)).rowcount:
        first = {"id": first_id, "epoch": 1, "secret": secrets.token_bytes(32)}
        connection.execute(cluster.insert(), first)
    epoch: int = connection.execute(select(cluster.c.epoch)).scalar_one()
    return epoch
