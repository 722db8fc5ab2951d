import csv
import io
import itertools
import json
import sys

import pytest

from dsec.states import PLATFORM_FAILURES, State
from examples.humaneval import evaluate

EVALUATE = f"{sys.executable} {evaluate.__file__}"
RIGHT = {"task_id": "HumanEval/2", "completion": "    return number % 1\n"}
WRONG = {"task_id": "HumanEval/2", "completion": "    return 0\n"}
LENGTH = {"task_id": "HumanEval/23", "completion": "    return len(string)\n"}


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(("samples", "passed", "k"), [(5, 0, 2), (5, 2, 1), (5, 2, 3), (5, 3, 3)])
def test_pass_at_k_is_the_share_of_draws_that_hold_a_pass(samples, passed, k):
    draws = list(itertools.combinations([True] * passed + [False] * (samples - passed), k))
    assert evaluate.pass_at_k(samples, passed, k) == pytest.approx(
        sum(map(any, draws)) / len(draws)
    )


@pytest.mark.parametrize("state", [*sorted(PLATFORM_FAILURES), State.CANCELLED, State.PENDING])
def test_a_failure_that_is_not_the_completions_is_no_verdict(state):
    assert evaluate.verdict({"state": state, "exit_code": 137, "result": None}) is None


def test_a_grader_that_could_not_start_gives_no_verdict():
    assert evaluate.verdict({"state": "FAILED", "exit_code": 127, "result": None}) is None


def test_several_completions_of_a_problem_give_pass_at_k(cluster):
    cluster.write("samples.jsonl", json_lines(RIGHT, WRONG, LENGTH, WRONG, WRONG, LENGTH))
    assert cluster.output(f"{EVALUATE} samples.jsonl -k 1 -k 2").splitlines() == [
        "3 of 6 completions passed",
        "pass@1 = 0.6250 over 2 problem(s)",
        "pass@2 = 0.7500 over 2 problem(s)",
    ]


def test_a_file_saved_by_a_spreadsheet_is_graded_like_a_clean_one(cluster):
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows([RIGHT, RIGHT.values(), [], WRONG.values()])
    cluster.write("samples.csv", text.getvalue().encode("utf-8-sig"))
    assert "1 of 2 completions passed" in cluster.output(f"{EVALUATE} samples.csv")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json_lines(RIGHT, RIGHT | {"task_id": "HumanEval/164"}), "'HumanEval/164'"),
        (json_lines({"task_id": "HumanEval/2", "solution": "x"}), "'completion'"),
        (json_lines(RIGHT) + "{broken\n", "line 2"),
        ("", "samples.jsonl"),
        (json_lines(RIGHT) + "\n" + json_lines(RIGHT | {"task_id": 2}), "samples.jsonl line 3"),
        (json_lines(RIGHT | {"task_id": 2}), "write it as HumanEval/2"),
        (json_lines(RIGHT | {"completion": ["x"]}), "line 1: the completion is not text"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(new_terminal, content, cause):
    terminal = new_terminal()
    terminal.write("samples.jsonl", content)
    assert cause in terminal.refused(f"{EVALUATE} samples.jsonl")


def test_a_job_with_ungraded_tasks_has_no_score_until_they_have_run_again(cluster):
    rows = evaluate.make_rows(evaluate.load_problems(), [RIGHT, RIGHT])
    cluster.write("rows.jsonl", json_lines(*rows))
    job = cluster.submit(f"--hold --manifest rows.jsonl {evaluate.GRADER}")
    cluster.run(f"dcancel {job}_1 && dctl release {job}")
    cluster.wait(job)
    refusal = cluster.refused(f"{EVALUATE} --job {job}")
    assert "1 of 2 completions were not graded (1 CANCELLED)" in refusal
    assert f"`dctl retry {job} --state CANCELLED`" in refusal

    cluster.run(f"dctl retry {job} --state CANCELLED")
    assert "2 of 2 completions passed" in cluster.output(f"{EVALUATE} --job {job}")


def test_each_group_gets_a_score_in_which_a_task_with_no_result_is_wrong(cluster):
    dies = RIGHT | {"completion": "    return 0\n", "model": "a"}
    cluster.write(
        "grader.sh",
        """grep -q 'return 0' $DSEC_INPUT && kill -9 $$
echo '{"passed": true}' >$DSEC_RESULT""",
    )
    rows = [RIGHT | {"model": "a", "passed": False}, dies, RIGHT | {"model": "b"}]
    cluster.write("rows.jsonl", json_lines(*rows))
    job = cluster.submit("--hold --manifest rows.jsonl grader.sh")
    scoring = cluster.start(f"{EVALUATE} --job {job} --by model 2>&1")
    assert scoring.stdout.readline().startswith(f"Waiting for job {job}")
    cluster.run(f"dctl release {job}")
    assert scoring.stdout.read().splitlines()[-6:] == [
        'model = "a"',
        "  1 of 2 completions passed",
        "  pass@1 = 0.5000 over 1 problem(s)",
        'model = "b"',
        "  1 of 1 completions passed",
        "  pass@1 = 1.0000 over 1 problem(s)",
    ]
    assert "write result.passed" in cluster.run(f"dacct -j {job} --group-by passed").stderr
    assert cluster.run(f"dacct -j {job} --columns result.passed,manifest.passed").stderr == ""


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-k 2", "HumanEval/23 has 1"),
        ("--by model", "no row has a column 'model'; the first has 'task_id'"),
        ("--save-failed lost/failed.jsonl", "there is no folder lost"),
    ],
)
def test_a_score_that_cannot_be_given_is_refused_before_grading(new_terminal, flags, cause):
    terminal = new_terminal()
    terminal.write("samples.jsonl", json_lines(RIGHT, LENGTH, WRONG))
    assert cause in terminal.refused(f"{EVALUATE} samples.jsonl {flags}")


@pytest.mark.parametrize("flag", ["--time 10s", "--mem 1G", "--backend fncall"])
def test_an_earlier_job_takes_no_new_limits(new_terminal, flag):
    assert f"{flag.split()[0]} can't apply" in new_terminal().refused(f"{EVALUATE} --job 1 {flag}")


def test_another_kind_of_job_is_named_as_such_even_if_it_was_cancelled(cluster):
    job = cluster.submit("--hold --wrap true")
    cluster.run(f"dcancel {job}")
    assert "is not a HumanEval job" in cluster.refused(f"{EVALUATE} --job {job}")


def test_markdown_fences_get_a_warning_and_stay(tmp_path, capsys):
    fenced = RIGHT | {"completion": "Here:\r\n```python\r\n    return number % 1\r\n```"}
    rows = [RIGHT | {"completion": "    return number % 1  # ```\n"}, fenced, fenced]
    (path := tmp_path / "samples.jsonl").write_text("\n" + json_lines(*rows))
    assert evaluate.read_completions(path, evaluate.load_problems()) == rows
    warning = capsys.readouterr().err
    assert "2 of 3 completions have a Markdown fence" in warning
    assert "samples.jsonl line 3" in warning


def test_null_completions_under_capital_names_are_wrong_and_get_a_warning(cluster):
    cluster.write("samples.jsonl", json_lines({"TASK_ID": "HumanEval/2", "Completion": None}))
    done = cluster.run(f"{EVALUATE} samples.jsonl")
    assert "0 of 1 completions passed" in done.stdout
    assert "every completion in samples.jsonl is empty" in done.stderr
    job = done.stderr.partition("Grading as job ")[2].split()[0]
    assert ", at assert candidate(3.5)" in cluster.output(f"dlog --stderr {job}_0")


def test_the_saved_failures_are_the_completions_as_they_were_given(cluster):
    wrong = WRONG | {"completion": "\treturn 0  # \u00e9\r\n", "model": "b"}
    cluster.write("samples.jsonl", json_lines(RIGHT | {"model": "a"}, wrong))
    cluster.run(f"{EVALUATE} samples.jsonl --by model --save-failed failed.jsonl")
    assert cluster.json("cat failed.jsonl") == wrong
    assert "would overwrite" in cluster.refused(
        f"{EVALUATE} failed.jsonl --save-failed ./failed.jsonl"
    )


def test_a_job_whose_every_task_ran_out_of_memory_gets_a_warning(capsys):
    task = {"state": "OUT_OF_MEMORY", "exit_code": 137, "result": None}
    evaluate.print_scores([task | {"columns": {"task_id": "HumanEval/2"}}], (), None)
    assert "every completion ran out of memory" in capsys.readouterr().err
