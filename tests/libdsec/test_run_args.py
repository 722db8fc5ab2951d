from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

from dsec.spec import InteractiveSpec
from libdsec import DSecContainerRunArgs, InvalidRequest, run_args


def spec_of(**fields):
    encoded = run_args.encode_spec(run_args.new_spec(DSecContainerRunArgs(**fields)))
    return msgspec.json.decode(encoded, type=InteractiveSpec)


def test_every_field_has_the_clusters_default():
    assert spec_of() == InteractiveSpec()


def test_units_are_converted():
    assert spec_of(
        memory_limit_mb=4096,
        cpu_cores_limit=0.5,
        ttl_running_stop=1.5,
        init_user=0,
        workdir=Path("/w"),
    ) == InteractiveSpec(
        memory_bytes=4 << 30, cpu_millis=500, idle_stop_s=1.5, user="0", workdir="/w"
    )


@pytest.mark.parametrize("limit", [600, 599.5, "10", "10m", timedelta(minutes=10)])
def test_a_time_limit_is_seconds_or_a_flags_text(limit):
    assert spec_of(time_limit=limit).time_limit_s == 600


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("memory_limit_mb", 1),
        ("memory_limit_mb", "4G"),
        ("cpu_cores_limit", 0),
        ("cpu_cores_limit", True),
        ("cpu_cores_limit", float("nan")),
        ("ttl_running_stop", -1),
        ("ttl_running_pause", "soon"),
        ("ttl_paused_stop", -1),
        ("latency_class", "fast"),
        ("qos", ["high"]),
        ("gres", {"seat": 0.5}),
        ("time_limit", -1),
        ("container_image", ""),
        ("workdir", "relative"),
        ("init_user", ""),
        ("env", {"A=B": "c"}),
        ("env", {"A": 1}),
        ("env", ["A=1"]),
        ("labels", {"step": 3}),
        ("name", "a\0"),
        ("name", "n" * 2000),
        ("network_rules", ["pypi:"]),
        ("protect", [""]),
        ("disk_limit_mb", -1),
        ("network_rules", {"pypi": "no"}),
    ],
)
def test_a_bad_value_is_named_by_its_field(field, value):
    with pytest.raises(InvalidRequest, match=field):
        spec_of(**{field: value})


def test_network_rules_are_a_mapping_a_list_or_text():
    forms = ({"pypi": True, "npm": False}, ["pypi", "!npm"], "pypi,!npm")
    assert [spec_of(network_rules=form).rules.network for form in forms] == [forms[0]] * 3


def test_idle_times_take_text_as_the_time_limit_does():
    spec = spec_of(ttl_running_pause="10m", ttl_paused_stop="1:00:00")
    assert (spec.idle_pause_s, spec.paused_stop_s) == (600, 3600)
