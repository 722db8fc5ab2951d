from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from dsec.api import QueueEntry
from dsec.commands.queue_format import FIELDS, LineFormat, queue_rows
from dsec.errors import InvalidRequest
from dsec.states import State

NOW = datetime(2025, 6, 30, tzinfo=UTC)
WAITING = QueueEntry(
    job_id=12,
    indices="3-4",
    task_count=2,
    throttle=1,
    name="sweep",
    user="ada",
    state=State.PENDING,
    reason="Resources",
    node=None,
    attempts=0,
    cpu_millis=500,
    memory_bytes=2**30,
    time_limit_s=600,
    nice=0,
    project="lab/evals",
    qos="high",
    partition="main",
    latency_class="be",
    priority=70,
    dependency="afterok:11",
    constraint="",
    gres={"seat": 2},
    begin_at=None,
    paused_s=0,
    comment="",
    submitted_at=NOW,
    started_at=None,
)
STARTED = {"state": State.RUNNING, "node": "n1", "started_at": NOW - timedelta(seconds=65)}
RUNNING = replace(WAITING, indices=None, task_count=1, **STARTED)
PAUSED = replace(RUNNING, state=State.PAUSED, reason="Idle", paused_s=60)


def render(text, entry, unfold=False):
    layout = LineFormat(text)
    return "".join(map(layout.line, queue_rows([entry], layout.codes, NOW, unfold=unfold)))


@pytest.mark.parametrize(
    ("text", "entry", "line"),
    [
        ("%i %t %R %M %C %m", WAITING, "12_[3-4%1] PD (Resources) 0:00 0.5 1G"),
        ("%i %K %T %R %M %l %L", RUNNING, "12 N/A RUNNING n1 1:05 10:00 8:55"),
        ("%P %a %q %Q %E %f %b", WAITING, "main lab/evals high 70 afterok:11 (null) seat:2"),
        ("%t %R %M %L %e", PAUSED, "S n1(Idle) 0:05 9:55 N/A"),
        ("|%7j|%.7j|%.3j|100%%", RUNNING, "|sweep  |  sweep|swe|100%"),
        ("%j", replace(RUNNING, name="%s\x1b"), r"%s\x1b"),
    ],
)
def test_codes_and_widths_mean_what_they_do_in_squeue(text, entry, line):
    assert render(text, entry) == line + "\n"


def test_unfolding_gives_each_task_its_id_and_index():
    assert render("%i %F %K", WAITING, unfold=True) == "12_3 12 3\n12_4 12 4\n"


def test_all_is_every_field():
    assert len(render("%all", RUNNING).split("|")) == len(FIELDS)


@pytest.mark.parametrize("text", ["%Z", "%i %", "%.99999999i"])
def test_an_unknown_code_is_refused_with_those_that_exist(text):
    with pytest.raises(InvalidRequest, match="choose from %i"):
        LineFormat(text)
