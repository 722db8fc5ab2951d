import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.errors import InvalidRequest
from dsec.units import GIB
from libdsec.submission import build_submission, sbatch_flags
from libdsec.submission.directives import read_directives, split_words
from libdsec.submission.options import FLAGS
from libdsec.submission.script import Script

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def script(folder):
    def write(*lines):
        (folder / "job.sh").write_text("\n".join(["#!/bin/bash", *lines, "true\n"]))
        return "job.sh"

    return write


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("#SBATCH --job-name=x", "x"),
        ("#DSUB --job-name x", "x"),
        ("#SBATCH\t-Jx", "x"),
        ("#SBATCH -HJ x -N1", "x"),
        ("#SBATCH--job=x", "x"),
        ("#SBATCH -J y -J x", "x"),
        ("#SBATCH -J x  # it's a name", "x"),
        ("#SBATCH -J x#y", "x"),
        ("#SBATCH -J \"a #b\"' c'", "a #b c"),
        (r"#SBATCH -J a\ b\#\"", 'a b#"'),
        ("#SBATCH -J --hold", "--hold"),
        ("##SBATCH -J x", "job.sh"),
        ("# SBATCH -J x", "job.sh"),
        (" #SBATCH -J x", "job.sh"),
        ("#DSUBMIT it's done", "job.sh"),
        ("\n# note\n  # note\n#SBATCH -J x", "x"),
    ],
)
def test_directives_follow_sbatchs_rules(script, line, name):
    assert build_submission(script(line)).spec.name == name


def test_an_optional_value_needs_an_equals_sign(script, refusal):
    assert build_submission(script("#SBATCH --nice")).spec.nice == 100
    assert build_submission(script("#SBATCH --nice=5")).spec.nice == 5
    assert "'5' is not a flag" in refusal(script("#SBATCH --nice 5"))


def test_the_caller_wins_over_the_script(script):
    path = script(
        "#SBATCH --nodes=4 --mem-per-cpu=1G --no-requeue --hold -t 5",
        "#DSUB --host-job --label a=script --label b=script",
    )
    options = {"nodes": 1, "mem": "3G", "requeue": True, "hold": False, "label": "a=caller"}
    spec = build_submission(path, image="host", **options).spec
    assert (spec.memory_bytes, spec.requeue, spec.hold) == (3 * GIB, True, False)
    assert (spec.time_limit_s, spec.sealed) == (300, True)
    assert spec.labels == {"a": "caller", "b": "script"}


def test_harmless_flags_give_one_warning_between_them(script):
    path = script(
        "#SBATCH --mail-type=END --mail-u ada@example.org",
        "#SBATCH -p short -A lab --ntasks-per-node=1 --gres=none -c 2 --mail-type=FAIL",
    )
    with pytest.warns(UserWarning, match="no meaning here") as caught:
        assert build_submission(path).spec.cpu_millis == 2000
    (warning,) = caught
    assert str(warning.message).endswith(": --mail-type, --mail-user")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nodes=4", "--nodes: 4 is not supported"),
        ("-n 16", "--ntasks: 16 is not supported"),
        ("--ntasks-per-node=2", "--ntasks-per-node=2 is not supported"),
        ("-L 1", "--licenses=1 is not supported"),
        ("--dep expand:1", "--dependency: 'expand' is not a kind of dependency"),
        ("-b soon", "--begin: 'soon' is not a time"),
        ("--exclusive", "--exclusive is not supported"),
        ("--input=in.txt", "--input: 'in.txt' is not COLUMN:PATH; unlike sbatch's"),
        ("-i in.txt", "dsub has no -i"),
        ("--frobnicate", "dsub has no --frobnicate"),
        ("--man=rows.csv", "dsub has no --man"),
        ("--mail=x", "--mail is ambiguous: it could be --mail-type, --mail-user"),
        ("--wrap=true", "--wrap can't be a directive"),
        ("hetjob", "hetjob: heterogeneous jobs are not supported"),
        ("--hold=yes", "--hold takes no value"),
        ("--time", "--time needs a value"),
        ("--time=soon", "--time: 'soon' is not a time limit"),
        ("-J my job", "'job' is not a flag"),
        ("-J 'my job", "the quote ' is never closed"),
    ],
)
def test_a_directive_that_cannot_be_met_is_refused_with_its_line(script, refusal, flags, message):
    assert refusal(script("", f"#SBATCH {flags}")).startswith(f"job.sh line 3: {message}")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["set -e", "#DSUB --image host"], "line 3: .* comes after the first command"),
        (["set -e", "#SBATCH --image host"], "line 3: this #SBATCH .* after the first command"),
        (["  #DSUB --image host"], "line 2: .* is indented"),
        (["#SBATCH -o $HOME/x.out"], "line 2: no variable is expanded"),
    ],
)
def test_a_directive_that_does_not_do_what_it_seems_to_gives_a_warning(script, lines, message):
    with pytest.warns(UserWarning, match=message):
        assert not build_submission(script(*lines)).spec.sealed


def test_each_flag_of_sbatch_is_in_one_table():
    shared, harmless, refused = (
        sbatch_flags.arities(table).keys()
        for table in (sbatch_flags.SHARED, sbatch_flags.HARMLESS, sbatch_flags.REFUSED)
    )
    own = {key.replace("_", "-") for key in FLAGS}
    assert shared <= own
    assert harmless.isdisjoint(refused)
    assert own.isdisjoint(harmless | refused)
    assert {*sbatch_flags.LETTERS.values(), *sbatch_flags.NEUTRAL_VALUES} <= harmless | refused


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters(exclude_characters="\\\n"))))
def test_words_quoted_for_a_shell_come_back_whole(words):
    assert split_words(shlex.join(words)) == words


@settings(derandomize=True, deadline=None)
@given(st.text("-=JHNnic \t'\"\\#1é\0"))
def test_any_directive_is_read_or_refused_with_its_line(line):
    try:
        read = read_directives(Script("s", "s", f"#DSUB {line}".encode()), lambda _: None)
        places = [setting.origin for setting in read]
    except InvalidRequest as error:
        places = [str(error)]
    assert all(place.startswith("s line 1: ") for place in places)
