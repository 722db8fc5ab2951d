import os
import signal
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

from dsec.api import Submission
from dsec.spec import Bind, InputFile, WarningSignal
from dsec.units import GIB, MIB
from libdsec.submission import build_submission

pytestmark = pytest.mark.filterwarnings("error")


def spec_of(**options):
    """The spec as the controller reads it, and so within the bounds of its types."""
    submission = build_submission(wrap="true", **options)
    return msgspec.json.decode(msgspec.json.encode(submission), type=Submission).spec


@pytest.mark.parametrize(
    ("option", "forms", "field", "expected"),
    [
        ("array", ["0-9", "[0-9]", "0-4,5-9", range(10), range(9, -1, -1)], "array", "0-9"),
        ("array", ["0-15:5", range(0, 16, 5), [15, 0, 5, 10]], "array", "0-15:5"),
        ("array", ["0", [0]], "array", "0"),
        ("array", ["0-9%3", "1,5%3"], "throttle", 3),
        ("cpus_per_task", ["0.5", ".5", 0.5], "cpu_millis", 500),
        ("mem", ["2G", "2gb", "2048", 2048], "memory_bytes", 2 * GIB),
        ("time", ["10", 10, "10:00", "600s", timedelta(minutes=10)], "time_limit_s", 600),
        ("time", [0.5, "0:30", timedelta(seconds=29.5)], "time_limit_s", 30),
        ("time", ["0", 0, "UNLIMITED"], "time_limit_s", 0),
        ("label", ["a=b=c", ["a=1", "a=b=c"], {"a": "b=c"}], "labels", {"a": "b=c"}),
        ("collect", ["*.xml", ["*.xml", "*.xml"], Path("*.xml")], "collect", ("*.xml",)),
        ("nodelist", ["n[1-2],m", ["n[1-2]", "m"]], "nodelist", ("n1", "n2", "m")),
        ("exclude", ["n[08-09]"], "exclude", ("n08", "n09")),
        ("nice", ["-5", -5], "nice", -5),
        ("retries", ["2", 2], "retries", 2),
        ("requeue", [False], "requeue", False),
        ("no_requeue", [True], "requeue", False),
        ("oversubscribe", [True], "oversubscribe", True),
        ("hold", [True], "hold", True),
        ("network", ["host"], "network", "host"),
        ("open_mode", ["append"], "append_output", True),
        ("signal", ["USR1", "sigusr1@60", "R:10", signal.SIGUSR1], "warning",
            WarningSignal(number=10, before_s=60)),
        ("signal", ["B:TERM@5"], "warning", WarningSignal(number=15, before_s=5, script_only=True)),
    ],
)  # fmt: skip
def test_an_option_takes_its_flags_text_or_a_python_value(option, forms, field, expected):
    for form in forms:
        assert getattr(spec_of(**{option: form}), field) == expected, form


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"array": "9-0"}, "--array: the range '9-0' must count upwards"),
        ({"array": ""}, "--array: there is no index"),
        ({"array": range(0)}, "--array: there is no index"),
        ({"array": range(10**12)}, "above the highest allowed"),
        ({"array": 10}, "--array: 10 could be a count or an index"),
        ({"array": "%4"}, "--array needs indices"),
        ({"array": "0-3%x"}, "--array: 'x' is not a whole number"),
        ({"cpus_per_task": 0}, "--cpus-per-task: '0' is not a number of CPUs"),
        ({"cpus_per_task": float("nan")}, "'nan' is not a number of CPUs"),
        ({"mem": "lots"}, "--mem: 'lots' is not a size"),
        ({"mem": 0}, "--mem: 0, which in Slurm is all of a node"),
        ({"mem": "1K"}, "below the least, 4M"),
        ({"mem": 4 * GIB}, "a bare number is MiB"),
        ({"mem": "1G", "mem_per_cpu": "1G"}, "--mem and --mem-per-cpu exclude each other"),
        ({"mem": "{size}"}, "--mem names a column, so it needs a --manifest"),
        ({"time": "soon"}, "--time: 'soon' is not a time limit"),
        ({"time": timedelta(0)}, "leaves no time"),
        ({"nodes": 2}, "--nodes: 2 is not supported"),
        ({"ntasks": "8"}, "--ntasks: 8 is not supported"),
        ({"signal": "NOPE"}, "there is no signal NOPE"),
        ({"network": "pypi:1"}, "--network: 'pypi:1' is not a service"),
        ({"disk": "1K"}, "--disk: '1K' is not from 1M"),
        ({"backend": "jail"}, "--backend: 'jail' is not supported"),
        ({"image": ""}, "--image: the value is empty"),
        ({"image": "host", "host_job": True}, "--image and --host-job exclude each other"),
        ({"image": "host", "chdir": "work"}, "it must start with /"),
        ({"input": "a:b"}, "--input names a column, so it needs a --manifest"),
        ({"input": "data.txt"}, "is not COLUMN:PATH"),
        ({"label": "x"}, "--label: 'x' is not KEY=VALUE"),
        ({"hold": "no"}, "--hold: 'no' is not True or False"),
        ({"job_name": "a\0b"}, "NUL"),
        ({"job_name": "caf\udce9"}, "is not valid UTF-8"),
        ({"comment": "x" * 1025}, "the limit is 1024"),
        ({"nodelist": "n[1-"}, "unbalanced brackets"),
        ({"wrap": " "}, "--wrap: the command is empty"),
        ({"wrap": None}, "give a script"),
        ({"bind": "missing"}, "--bind: missing: No such file"),
        ({"bind": ".:a"}, "it must start with /"),
        ({"bind": ".:/a:/b"}, "is not SRC[:DST][:ro]"),
        ({"chdir": "missing"}, "--chdir: missing: No such file"),
        ({"chdir": "/dev/null"}, "is not a folder"),
        ({"output": "logs/"}, "is a folder"),
        ({"output": "/usr"}, "is a folder"),
        ({"error": "/dev/stderr"}, "`dlog -f` follows its output"),
        ({"export": "ALL,NONE"}, "ALL and NONE exclude each other"),
        ({"export": "=1"}, "is not the name of a variable"),
    ],
)
def test_a_bad_option_is_refused_by_name(refusal, options, message):
    assert message in refusal(**options)


def test_a_misspelt_keyword_is_a_type_error():
    with pytest.raises(TypeError, match="unknown option 'memory'"):
        build_submission(wrap="true", memory="1G")


def test_memory_per_cpu_is_multiplied_by_the_cpus():
    assert spec_of(mem_per_cpu="1G", cpus_per_task=4).memory_bytes == 4 * GIB
    assert spec_of(mem_per_cpu="1G", cpus_per_task=0.25).memory_bytes == 256 * MIB
    alone = spec_of(mem_per_cpu="1G")
    assert (alone.cpu_millis, alone.memory_bytes) == (1000, GIB)


def test_what_is_not_asked_for_is_left_to_the_cluster():
    spec = spec_of(mem=None)
    assert (spec.cpu_millis, spec.memory_bytes, spec.time_limit_s) == (None, None, None)


def test_a_node_list_with_a_slash_is_a_file(folder):
    (folder / "nodes").write_text("n[1-2]  # fast\r\nm\r\n")
    assert spec_of(nodelist="./nodes").nodelist == ("n1", "n2", "m")


def test_an_image_or_a_manifest_seals_a_job_unless_it_is_a_host_job():
    assert not spec_of().sealed
    assert spec_of(image="host", host_job=False).image == "host"
    assert spec_of(manifest=[{}]).image == "host"
    assert not spec_of(manifest=[{}], host_job=True).sealed


def test_a_host_job_starts_and_writes_its_output_in_the_submit_folder(folder):
    spec = spec_of()
    assert (spec.workdir, spec.submit_dir) == (str(folder), str(folder))
    assert spec.output == f"{folder}/dsec-%j.out"
    assert spec_of(array="0").output == f"{folder}/dsec-%A_%a.out"


def test_a_sealed_job_takes_nothing_from_the_submitter():
    spec = spec_of(image="host")
    assert (spec.workdir, spec.submit_dir, spec.output, spec.env) == (None, None, None, {})


def test_relative_output_follows_chdir_only_in_a_host_job(folder):
    (folder / "real").mkdir()
    (folder / "link").symlink_to("real")
    host = spec_of(chdir="link", error="e")
    assert (host.workdir, host.submit_dir) == (f"{folder}/real", str(folder))
    assert (host.output, host.error) == (f"{folder}/real/dsec-%j.out", f"{folder}/real/e")
    sealed = spec_of(image="host", chdir="/work/", output="o")
    assert (sealed.workdir, sealed.output) == ("/work", f"{folder}/o")


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("logs/new/%4a.out", "logs/new/%4a.out"),
        ("link/%A/%a.out", "50%%j/%A/%a.out"),
        ("link/../x", "x"),
        ("link%j", "link%j"),
        ("50%%j/file-link", "target"),
        ("100%.out", "100%%.out"),
        ("%j-100%", "%j-100%%"),
        (r"a\%j", "a%%j"),
    ],
)
def test_a_file_pattern_is_resolved_up_to_its_first_symbol(folder, pattern, expected):
    (folder / "50%j").mkdir()
    (folder / "link").symlink_to("50%j")
    (folder / "link/file-link").symlink_to("../target")
    assert spec_of(output=pattern).output == f"{folder}/{expected}"


def test_a_percent_in_the_submit_folder_is_no_symbol(folder, monkeypatch):
    (folder / "%a").mkdir()
    monkeypatch.chdir("%a")
    assert spec_of().output == f"{folder}/%%a/dsec-%j.out"


def test_an_unknown_symbol_stays_with_a_warning(folder):
    with pytest.warns(UserWarning, match="%b in %j_%b stands for nothing"):
        assert spec_of(output="%j_%b").output == f"{folder}/%j_%%b"


def test_output_can_be_thrown_away():
    assert spec_of(output="/dev/null").output == spec_of(output="none").output == "/dev/null"


def test_a_binds_source_is_resolved(folder):
    (folder / "real").mkdir()
    (folder / "link").symlink_to("real")
    real = f"{folder}/real"
    assert spec_of(image="host", bind=["link:/data:ro", "link"]).binds == (
        Bind(source=real, target="/data", read_only=True),
        Bind(source=real, target=f"{folder}/link"),
    )
    assert spec_of(bind="link:ro").binds == (Bind(source=real, target=real, read_only=True),)


def test_inputs_are_text_or_a_mapping():
    for form in ("code:a:b.py", {"code": Path("a:b.py")}):
        spec = spec_of(manifest=[{"code": ""}], input=form)
        assert spec.inputs == (InputFile(column="code", path="a:b.py"),)


def test_a_host_job_gets_all_variables_but_the_token_and_an_outer_jobs(monkeypatch):
    kept = ["MINE", "DSEC_HOME", "DSEC_URL", "SLURM_CONF", "BASH_FUNC_module%%"]
    dropped = ["DSEC_TOKEN", "DSEC_INPUT", "DSEC_ARRAY_TASK_ID", "SLURM_JOB_ID", "SLURM_NTASKS"]
    for name in kept + dropped:
        monkeypatch.setenv(name, "é")
    env = spec_of().env
    assert {name: env[name] for name in kept + dropped if name in env} == dict.fromkeys(kept, "é")


def test_a_variable_that_is_not_utf8_is_left_out_with_a_warning(monkeypatch, refusal):
    monkeypatch.setitem(os.environb, b"LATIN", b"caf\xe9")
    with pytest.warns(UserWarning, match="LATIN, which is not valid UTF-8"):
        assert "LATIN" not in spec_of().env
    assert "the value of LATIN is not valid UTF-8" in refusal(export="LATIN")


def test_export_takes_slurms_forms(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("MINE", "1")
    monkeypatch.setenv("OTHER", "2")
    assert spec_of(export="NIL").env == {}
    login = spec_of(export="none").env
    assert login["HOME"] == "/home/ada"
    assert login.keys() <= {"HOME", "USER", "LOGNAME", "SHELL", "PATH"}
    assert spec_of(export="MINE,A=,'B=x,y'").env == login | {"MINE": "1", "A": "", "B": "x,y"}
    assert spec_of(export="MINE=3,ALL").env == spec_of().env | {"MINE": "3"}
    assert spec_of(export=["ALL", "A=x,y"]).env == spec_of().env | {"A": "x,y"}


def test_a_sealed_job_gets_only_the_variables_named(monkeypatch):
    monkeypatch.setenv("MINE", "1")
    assert spec_of(image="host", export={"A": "x,y"}).env == {"A": "x,y"}
    with pytest.warns(UserWarning, match="ALL adds nothing to a sealed job"):
        assert spec_of(image="host", export="ALL,MINE").env == {"MINE": "1"}
    with pytest.warns(UserWarning, match="NO_SUCH is not set"):
        assert spec_of(image="host", export="NO_SUCH").env == {}
