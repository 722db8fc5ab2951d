"""Rebuilds the controller's memory from the database. What nodes have is settled when they dial."""

import secrets
import sys
from collections import defaultdict
from functools import cache
from itertools import groupby
from operator import itemgetter

from msgspec import msgpack
from msgspec.structs import asdict
from sqlalchemy import Connection, select

from dsec.config import Config
from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db import tables
from dsec.dsecctld.db.database import AnyRow, Database
from dsec.dsecctld.db.serials import highest_id_ever
from dsec.dsecctld.db.tables import attempts, jobs, tasks
from dsec.dsecctld.jobs import LiveJob
from dsec.dsecctld.journal import Journal
from dsec.dsecctld.peers import Peer
from dsec.dsecctld.stored import indices_where, load_jobs, load_jobs_by_id, target_ids
from dsec.dsecctld.usage import restore_usage
from dsec.dsecctld.watchers import Watchers
from dsec.home import Home
from dsec.ids import AttemptId
from dsec.indices import IndexSet
from dsec.link import Offer
from dsec.scheduler.cluster import Cluster
from dsec.scheduler.jobs import on_submitted
from dsec.scheduler.model import Attempt, Node, Purpose, Tries
from dsec.scheduler.policy import Policy
from dsec.states import State
from dsec.store.opening import open_store

_UNFINISHED = jobs.c.ended_at.is_(None)
_OPEN_ATTEMPTS = select(
    *attempts.c["job_id", "task_index", "number", "node", "incarnation"],
    *attempts.c["time_limit_s", "started_at", "stopping"],
).where(attempts.c.ended_at.is_(None))


def recover(connection: Connection, database: Database, home: Home, config: Config) -> Controller:
    policy = Policy(qos=config.qos, seed=secrets.randbits(32), **asdict(config.priority))
    cluster = Cluster(config.controller.max_requeues, policy)
    restore_usage(connection, cluster)
    peers = {}
    for row in connection.execute(tables.nodes.select()):
        offer = msgpack.decode(row.offer, type=Offer)
        drained = row.drain_reason is not None
        cluster.nodes[row.name] = Node(name=row.name, offer=offer, drained=drained)
        peers[row.name] = Peer(
            drain_reason=row.drain_reason or "", unix_url=row.unix_url, tcp_url=row.tcp_url
        )
    live = load_jobs(connection, _UNFINISHED, config)
    targets = target_ids(job.tasks.dependencies for job in live.values())
    ended = load_jobs_by_id(connection, targets - live.keys(), config)
    _restore_tasks(connection, cluster, live, ended)
    identity = connection.execute(tables.cluster.select()).one()
    watchers = Watchers()
    return Controller(
        home=home,
        config=config,
        database=database,
        store=open_store(home, config.store),
        cluster_id=identity.id,
        epoch=identity.epoch,
        secret=identity.secret,
        cluster=cluster,
        jobs=live,
        last_job_id=highest_id_ever(connection, jobs),
        peers=peers,
        journal=Journal(database, config, cluster, live, peers, watchers),
        watchers=watchers,
    )


def _restore_tasks(
    connection: Connection, cluster: Cluster, live: dict[int, LiveJob], ended: dict[int, LiveJob]
) -> None:
    """What waits is what has neither ended nor an open attempt."""
    of_live_jobs = tasks.c.job_id.in_(select(jobs.c.id).where(_UNFINISHED))
    shared = cache(Tries)  # A million tasks that are retried have only a few different counts.
    for job_id, index, tried, failures, losses in connection.execute(
        select(*tasks.c["job_id", "task_index", "attempts", "failures", "losses"]).where(
            of_live_jobs, tasks.c.state == State.PENDING, tasks.c.attempts > 0
        )
    ):
        live[job_id].tasks.tries[index] = shared(tried, failures, losses)
    taken = indices_where(connection, of_live_jobs & (tasks.c.state != State.PENDING))
    open_rows: dict[int, list[AnyRow]] = defaultdict(list)
    for job_id, rows in groupby(connection.execute(_OPEN_ATTEMPTS).all(), itemgetter(0)):
        open_rows[job_id] += rows

    holds = select(jobs.c.id, jobs.c.held, jobs.c.admin_held).where(_UNFINISHED).order_by(jobs.c.id)
    for job_id, held_text, admin_held_text in connection.execute(holds):
        job, held = live[job_id].tasks, IndexSet.parse(held_text)
        placed = [
            Attempt(
                id=AttemptId(job_id, index, number),
                job=job,
                node=cluster.nodes[node],
                incarnation=sys.intern(incarnation),
                needs=job.needs_of(index),
                time_limit_s=time_limit_s or 0,
                held=held_text != "" and index in held,
                started_at=started_at,
                maybe_seen=started_at is None and job.shows_starts_early,
                stopping=Purpose(stopping) if stopping else None,
            )
            for _, index, number, node, incarnation, time_limit_s, started_at, stopping in (
                open_rows.pop(job_id, ())
            )
        ]
        job.ready = live[job_id].header.indices - taken.pop(job_id, IndexSet())
        if placed:
            job.ready -= IndexSet(attempt.id.task_index for attempt in placed)
        if held:
            job.ready, job.held = job.ready - held, job.ready & held
            job.admin_held = IndexSet.parse(admin_held_text or "")
        targets = [ended[i].tasks for i in target_ids([job.dependencies]) if i in ended]
        on_submitted(cluster, job, placed, targets)
