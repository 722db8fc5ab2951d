"""The program that does the database's part of `dsec move-database`, `backup` and `restore`.

It takes a `Transfer` on standard input, and answers with a `Transferred`.
"""

import sys
import time
from pathlib import Path

import msgspec
from sqlalchemy import Connection

from dsec.cluster.transfer import Transfer, Transferred
from dsec.dsecctld.db import migrations, tables
from dsec.dsecctld.db.copying import check_empty, copy_all, in_database, in_file
from dsec.dsecctld.db.epochs import stored_cluster_id
from dsec.dsecctld.db.serials import highest_id_ever, set_highest_id
from dsec.errors import DSecError
from dsec.home import Home

# More than one controller takes on average. And at least so many, in case a clock is wrong.
_JOBS_PER_S = 1000
_MIN_SKIPPED_IDS = 1_000_000


def carry_out(order: Transfer) -> Transferred:
    home, file = Home(order.home), Path(order.file)
    if order.action == "save":
        with in_database(home, order.database, reads=True) as source, in_file(file) as target:
            return Transferred(copy_all(source, target), stored_cluster_id(source) or "")
    with in_file(file) as source, in_database(home, order.database, reads=False) as target:
        check_empty(target, order.database.location or str(home.database))
        if order.action == "check":
            return Transferred(0, "")
        migrations.upgrade(source)
        row_count = copy_all(source, target)
        if order.saved_at is not None:
            _leap_over_the_lost_time(target, order.saved_at)
        return Transferred(row_count, stored_cluster_id(source) or "")


def _leap_over_the_lost_time(connection: Connection, saved_at: float) -> None:
    """Nodes have seen later epochs. Later ids name output in the store, and stand in tickets."""
    now = int(time.time())
    connection.execute(tables.cluster.update().values(epoch=tables.cluster.c.epoch + now))
    skipped = _MIN_SKIPPED_IDS + _JOBS_PER_S * max(now - int(saved_at), 0)
    for table in (tables.jobs, tables.builds):
        set_highest_id(connection, table, highest_id_ever(connection, table) + skipped)


if __name__ == "__main__":
    try:
        done = carry_out(msgspec.json.decode(sys.stdin.buffer.read(), type=Transfer))
    except DSecError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(msgspec.json.encode(done))
