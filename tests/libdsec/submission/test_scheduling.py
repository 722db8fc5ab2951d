import time
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.dependencies import format_dependencies, parse_dependencies
from dsec.errors import DSecError
from dsec.spec import Dependencies, Dependency
from libdsec.submission import build_submission


def spec_of(**options):
    return build_submission(wrap="true", **options).spec


def test_a_sites_directives_are_kept_and_an_empty_value_undoes_each(folder):
    (folder / "job.sh").write_text(
        "#SBATCH -p short,long --acco=lab/evals -qhigh -C 'a&b' --gres=seat:2 -d singleton\ntrue\n"
    )
    spec = build_submission("job.sh").spec
    assert (spec.partitions, spec.project, spec.qos) == (("short", "long"), "lab/evals", "high")
    assert (spec.constraint, spec.gres) == ("a&b", {"seat": 2})
    assert spec.dependencies.on == (Dependency(kind="singleton"),)
    keys = ("partition", "account", "qos", "constraint", "gres", "dependency")
    spec = build_submission("job.sh", **dict.fromkeys(keys, "")).spec
    assert (spec.partitions, spec.project, spec.qos) == ((), None, None)
    assert (spec.constraint, spec.gres, spec.dependencies) == ("", {}, Dependencies())


@pytest.mark.parametrize(
    ("value", "counts"),
    [
        ("gpu", {"gpu": 1}),
        ("gpu:2,seat", {"gpu": 2, "seat": 1}),
        ("gpu:a100", {"gpu:a100": 1}),
        ("gpu:1g.5gb:3", {"gpu:1g.5gb": 3}),
        ("gpu:2080:1", {"gpu:2080": 1}),
        ("gres/gpu=2", {"gpu": 2}),
        ("bandwidth:2K", {"bandwidth": 2048}),
        ("gpu:0", {}),
        ("NONE", {}),
        ({"gpu:a100": 2}, {"gpu:a100": 2}),
    ],
)
def test_gres_is_read_as_sbatch_reads_it(value, counts):
    assert spec_of(gres=value).gres == counts


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("afterok:12:13_4,singleton", "afterok:12,afterok:13_4,singleton"),
        ("after:12+5?afternotok:13", "after:12+5?afternotok:13"),
        ("AfterCorr:12_*(unfulfilled)", "aftercorr:12"),
        ("afterany:12_[1,3-5:2]:12_1", "afterany:12_1,afterany:12_3,afterany:12_5"),
        (12, "afterany:12"),
        (["afterok:1", "after:2"], "afterok:1,after:2"),
        ("0", ""),
    ],
)
def test_dependencies_are_read_as_sbatch_reads_them(value, written):
    assert format_dependencies(spec_of(dependency=value).dependencies) == written


def test_a_delay_is_in_minutes():
    assert spec_of(dependency="after:12+5").dependencies.on[0].delay_s == 300


def test_a_comma_where_a_colon_was_meant_gets_a_warning():
    with pytest.warns(UserWarning, match="afterany:13, and not afterok:13"):
        spec_of(dependency="afterok:12,13")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"01:,?_+[]-*é", "12", "after", "afterok", "singleton"])))
def test_any_dependency_is_refused_or_can_be_written_back(pieces):
    try:
        read = parse_dependencies("".join(pieces))
    except DSecError:
        return
    assert parse_dependencies(format_dependencies(read)).on == read.on


@pytest.mark.parametrize("value", ["now+1hour", "now+3600", timedelta(hours=1)])
def test_a_begin_may_count_from_now(value):
    before = time.time()
    assert before <= spec_of(begin=value).begin_at - 3600 + 0.001 <= time.time() + 0.002


def test_a_begin_may_be_a_datetime():
    assert spec_of(begin=datetime(2033, 5, 18, 3, 33, 20, tzinfo=UTC)).begin_at == 2e9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dependency": "afterok:"}, "--dependency: a job's id is missing"),
        ({"dependency": "afterok:Submitted batch job 3"}, "is not a job's id"),
        ({"dependency": "afterburstbuffer:3"}, "is not a kind of dependency"),
        ({"dependency": "afterok:3+5"}, "only `after` takes"),
        ({"dependency": "afterok:1,afterok:2?afterok:3"}, "but not both"),
        ({"dependency": "afterok:1_[0-99999]"}, "over 10,000 dependencies"),
        ({"begin": "soon"}, "--begin: 'soon' is not a time"),
        ({"begin": timedelta.max}, "too far from now"),
        ({"gres": "gpu:a:b:c"}, "is not NAME[[:TYPE]:COUNT]"),
        ({"gres": {"gpu": -1}}, "is not a whole number"),
        ({"latency_class": "fast"}, "use be or ls"),
        ({"cron": "@daily", "begin": "noon"}, "exclude each other"),
        ({"cron": "61 * * * *"}, "--cron: "),
    ],
)
def test_a_bad_value_is_refused_with_its_flag(refusal, options, message):
    assert message in refusal(**options)
