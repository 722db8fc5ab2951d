import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.errors import InvalidRequest
from dsec.units import (
    GIB,
    KIB,
    MIB,
    TIB,
    format_duration,
    format_size,
    parse_size,
    parse_time_limit,
)

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("512", 512 * MIB), ("4g", 4 * GIB), ("1.5 GiB", 1536 * MIB), ("8KB", 8 * KIB), ("1T", TIB)],
)
def test_sizes_are_binary_and_in_mib_by_default(text, size_bytes):
    assert parse_size(text) == size_bytes


@pytest.mark.parametrize("text", ["", "G", "-1G", "1,5G", "1e3", "4X", "nan"])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(InvalidRequest, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("10", 600),
        ("1:30", 90),
        ("1:00:00", 3600),
        ("2-12", 60 * 3600),
        ("1-0:30", 86400 + 1800),
        ("1-1:1:1", 90061),
        ("10s", 10),
        ("0.1s", 1),
        ("1.5h", 5400),
        ("UNLIMITED", 0),
    ],
)
def test_time_limits_are_read_as_slurm_reads_them(text, seconds):
    assert parse_time_limit(text) == seconds


@pytest.mark.parametrize("text", ["", "1:2:3:4", "1-", "-5", "ten", "1.5"])
def test_what_is_not_a_time_limit_is_refused(text):
    with pytest.raises(InvalidRequest, match="is not a time limit"):
        parse_time_limit(text)


@seeded
@given(st.integers(0, 400 * 86400))
def test_a_printed_duration_reads_back(seconds):
    assert parse_time_limit(format_duration(seconds)) == seconds


@seeded
@given(st.integers(KIB, 100 * TIB))
def test_a_printed_size_reads_back_to_its_rounding(size_bytes):
    assert parse_size(format_size(size_bytes)) == pytest.approx(size_bytes, rel=0.05)
