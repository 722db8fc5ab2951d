from datetime import UTC, datetime

import pytest

from dsec.errors import InvalidRequest
from libdsec.moments import parse_moment


def local(text):
    return datetime.fromisoformat(text).astimezone()


NOW = local("2025-06-18T10:30:00")


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2024-02-29", "2024-02-29T00:00"),
        ("2024-02-29T14:05:09", "2024-02-29T14:05:09"),
        ("9:15", "2025-06-18T09:15"),
        ("12:15AM", "2025-06-18T00:15"),
        ("01:15:30 pm", "2025-06-18T13:15:30"),
        ("0301", "2025-03-01T00:00"),
        ("030124", "2024-03-01T00:00"),
        ("03.01.24", "2024-03-01T00:00"),
        ("03/01-14:00", "2025-03-01T14:00"),
        ("midnight", "2025-06-18T00:00"),
        ("teatime", "2025-06-18T16:00"),
        ("now", "2025-06-18T10:30"),
        ("now-90", "2025-06-18T10:28:30"),
        ("now-1hour", "2025-06-18T09:30"),
        ("now+1weeks", "2025-06-25T10:30"),
    ],
)
def test_saccts_forms_are_read_in_local_time(text, moment):
    assert parse_moment(text, NOW) == local(moment)


def test_a_time_from_json_keeps_its_zone():
    assert parse_moment("2025-01-02T03:04:05Z", NOW) == datetime(2025, 1, 2, 3, 4, 5, tzinfo=UTC)


@pytest.mark.parametrize(
    "text", ["", "soon", "25:00", "13:00pm", "30/06", "now-1year", "now-" + "9" * 30]
)
def test_what_is_not_a_time_is_refused(text):
    with pytest.raises(InvalidRequest, match="is not a time"):
        parse_moment(text, NOW)


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("16:00", "2025-06-18T16:00"),
        ("9:15", "2025-06-19T09:15"),
        ("midnight", "2025-06-19T00:00"),
        ("elevenses", "2025-06-18T11:00"),
        ("tomorrow", "2025-06-19T00:00"),
        ("tomorrowT9:00", "2025-06-19T09:00"),
        ("noon tomorrow", "2025-06-19T12:00"),
        ("today-teatime", "2025-06-18T16:00"),
        ("03/01", "2026-03-01T00:00"),
        ("06/18-11:00", "2025-06-18T11:00"),
        ("06/18-10:00", "2026-06-18T10:00"),
        ("2025-01-02 3:04pm", "2025-01-02T15:04"),
        ("now + 90 minutes", "2025-06-18T12:00"),
    ],
)
def test_sbatchs_forms_mean_the_next_such_time(text, moment):
    assert parse_moment(text, NOW, ahead=True) == local(moment)


@pytest.mark.parametrize(
    "text", ["uts2000000000", "2033-05-18T05:33:20+02:00", "2033-05-17 22:33:20-05:00"]
)
def test_a_time_may_be_the_same_in_every_zone(text):
    assert parse_moment(text, NOW).timestamp() == 2e9
