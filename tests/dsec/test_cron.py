from datetime import datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from dsec.cron import Cron, local_zone
from dsec.errors import InvalidRequest


def firings(text, start, count, zone="UTC"):
    cron, found = Cron(text, zone), []
    moment = datetime.fromisoformat(start).replace(tzinfo=ZoneInfo(cron.time_zone)).timestamp()
    for _ in range(count):
        moment = cron.next_after(moment)
        found.append(datetime.fromtimestamp(moment, ZoneInfo(cron.time_zone)))
    return found


# The first of January 2027 is a Friday.
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 3 * * 0", ["01-03 03:00", "01-10 03:00"]),
        ("0 3 * * 7", ["01-03 03:00", "01-10 03:00"]),
        ("0 3 * * 6-7", ["01-02 03:00", "01-03 03:00", "01-09 03:00"]),
        ("0 3 * FEB mon", ["02-01 03:00", "02-08 03:00"]),
        ("0 3 5 * sun", ["01-03 03:00", "01-05 03:00", "01-10 03:00"]),
        ("0 3 */2 * sun", ["01-03 03:00", "01-17 03:00"]),
        ("*/25 1-5/4 * * *", ["01-01 01:00", "01-01 01:25", "01-01 01:50", "01-01 05:00"]),
        ("0 3 L * *", ["01-31 03:00", "02-28 03:00"]),
        ("0 3 * * mon#2", ["01-11 03:00", "02-08 03:00"]),
        (" @Daily\t", ["01-02 00:00", "01-03 00:00"]),
        ("@weekly", ["01-03 00:00", "01-10 00:00"]),
    ],
)
def test_the_fields_mean_what_they_do_in_a_crontab(text, expected):
    assert [f"{at:%m-%d %H:%M}" for at in firings(text, "2027-01-01", len(expected))] == expected


def test_a_fixed_time_fires_once_on_the_days_that_summer_time_starts_and_ends():
    def days(start):
        found = firings("CRON_TZ=Europe/Paris 30 2 * * *", start, 3)
        return [f"{at:%d %H:%M%z}" for at in found]

    assert days("2027-03-27") == ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]
    assert days("2027-10-30") == ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]


def test_a_start_in_the_repeated_hour_does_not_fire_its_time_again():
    second_pass = datetime.fromisoformat("2027-10-31T02:10+01:00").timestamp()
    next_day = datetime.fromisoformat("2027-11-01T02:30+01:00").timestamp()
    assert Cron("30 2 * * *", "Europe/Paris").next_after(second_pass) == next_day


@pytest.mark.parametrize("zone", ["America/Santiago", "Australia/Lord_Howe", "Europe/Dublin"])
def test_a_year_has_one_daily_firing_a_day_and_even_steps_in_any_zone(zone):
    for text in ("@daily", "15 2 * * *", "45 1 * * *"):
        dates = [at.date() for at in firings(text, "2027-01-01T12:00", 365, zone)]
        assert dates == [dates[0] + timedelta(days) for days in range(365)]
    moments = [at.timestamp() for at in firings("*/30 * * * *", "2027-03-20", 48 * 230, zone)]
    assert {later - sooner for sooner, later in pairwise(moments)} == {1800}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "give five fields"),
        ("* * * * * *", "give five fields"),
        ("@reboot", "@hourly"),
        ("60 * * * *", "bad minute"),
        ("*/0 * * * *", "bad minute"),
        ("* * * * 8", "bad day-of-week"),
        ("0 0 30 2 *", "bad day-of-month"),
        ("0 0 */31 2 mon#2", "never comes"),
        ("CRON_TZ=Mars/Olympus @daily", "names no time zone"),
        ("CRON_TZ=../../etc/passwd @daily", "names no time zone"),
        ("CRON_TZ=Europe @daily", "names no time zone"),
    ],
)
def test_what_is_no_schedule_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        Cron(text, "UTC")


def test_a_local_zone_without_a_name_is_refused_unless_the_schedule_names_one(monkeypatch):
    monkeypatch.setenv("TZ", ":Asia/Tokyo")
    assert local_zone() == "Asia/Tokyo"
    monkeypatch.setenv("TZ", "CET-1CEST")
    with pytest.raises(InvalidRequest, match="CRON_TZ="):
        Cron("@daily", local_zone())
    assert Cron("CRON_TZ=Europe/Paris @daily", local_zone()).time_zone == "Europe/Paris"
