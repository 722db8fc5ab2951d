"""How far a chore has come, so that a restart neither repeats it nor puts it off."""

from sqlalchemy import select

from dsec.dsecctld.controller import Controller
from dsec.dsecctld.db.bulk import upsert
from dsec.dsecctld.db.tables import chores

_SET = upsert(chores, "name done_until", updated="done_until")


async def done_until(ctl: Controller, name: str) -> float | None:
    query = select(chores.c.done_until).where(chores.c.name == name)
    moment: float | None = await ctl.database.read(lambda c: c.scalar(query), brief=True)
    return moment


async def mark_done(ctl: Controller, name: str, until: float) -> None:
    await ctl.database.write(lambda c: c.execute(_SET, {"name": name, "done_until": until}))
