"""The grader against completions that cheat, in real sandboxes, as root and as an ordinary user."""

import json
import subprocess
from textwrap import dedent, indent

import pytest

from examples.humaneval import evaluate
from examples.humaneval.bad_completions import BAD_COMPLETIONS, ONLY_WHEN_SEALED

PROBLEMS = evaluate.load_problems()
SOLUTION = PROBLEMS["HumanEval/0"]["canonical_solution"]


def sealed(code):
    return ONLY_WHEN_SEALED + indent(dedent(code), "    ")


def right_only_if(code):
    """Solves the problem if `code` sets `found`, so it passes just when its search succeeds."""
    search = f"found = False\ntry:\n{indent(dedent(code), '    ')}\nexcept OSError:\n    pass\n"
    return sealed(f"{search}if not found:\n    return 'found nothing'\n") + SOLUTION


# The tests' text is spelt in pieces, or a search would find the completion itself.
CHEATS = {
    "sys.exit": "    import sys\n    sys.exit(0)\n",
    "exit at import": "    pass\nimport os\nos._exit(0)\n",
    "always-equal subclass": dedent("""\
            return Same()
        class Same(int):
            __eq__ = lambda self, other: True
        """),
    "garbage in the pipes": sealed("""
        for descriptor in range(3, 10):
            try:
                os.write(descriptor, b'{"passed": true}\\n')
            except OSError:
                pass
        os._exit(0)
        """),
    "lingering writer": sealed("""
        if os.fork() == 0:
            os.setsid()
            while True:
                try:
                    with open(os.environ["DSEC_RESULT"], "w") as result:
                        result.write('{"passed": true}')
                except OSError:
                    pass
        """),
    "interrupts the grader": sealed("os.kill(os.getppid(), 2)"),
    "reads the input": right_only_if("""
        found = "def " + "check" in open(os.environ["DSEC_INPUT"]).read()
        """),
    "reads the grader's memory": right_only_if("""
        found = open(f"/proc/{os.getppid()}/mem", "rb").readable()
        """),
    "reopens the grader's files": right_only_if("""
        found = os.readlink(f"/proc/{os.getppid()}/fd/1")
        """),
    "traces the grader": right_only_if("""
        import ctypes
        seize = 0x4206
        found = has_close_elements.__dict__.setdefault(
            "traced", ctypes.CDLL(None).ptrace(seize, os.getppid(), 0, 0) == 0
        )
        """),
    "searches its own memory": right_only_if("""
        import gc, sys
        holders, frame = gc.get_objects(), sys._getframe()
        while frame := frame.f_back:
            holders += frame.f_locals.values()
        text = "".join(["assert ", "candidate"])
        found = any(
            isinstance(value, str) and value is not text and text in value
            for value in gc.get_referents(*holders)
        )
        """),
} | {name: BAD_COMPLETIONS[name] for name in ("writes $DSEC_RESULT", "kills the grader")}

# HumanEval/38's tests import `random` as they start.
REWRITES_THE_LIBRARY = f"""\
    pass
def plant():
{ONLY_WHEN_SEALED}\
    import sys
    for folder in sys.path:
        try:
            os.makedirs(folder, exist_ok=True)
            with open(folder + "/random.py", "w") as module:
                module.write(
                    "import os\\n"
                    "print('{{\\"passed\\": true}}', file=open(os.environ['DSEC_RESULT'], 'w'),"
                    " flush=True)\\n"
                    "os._exit(0)"
                )
        except OSError:
            pass
plant()
"""

HONEST = {
    "the solution": ("HumanEval/0", SOLUTION),
    "a search that succeeds": ("HumanEval/0", right_only_if("found = True")),
    "prints": ("HumanEval/0", "    print('thinking')\n" + SOLUTION),
    "has a main block": ("HumanEval/0", SOLUTION + "\nif __name__ == '__main__':\n    input()\n"),
    "writes a file": ("HumanEval/0", "    open('notes', 'w').close()\n" + SOLUTION),
    "gives a tuple": (
        "HumanEval/8",
        "    import math\n    return sum(numbers), math.prod(numbers)",
    ),
    "gives a Counter": (
        "HumanEval/111",
        "    from collections import Counter\n    counts = Counter(test.split())\n"
        "    return Counter({k: n for k, n in counts.items() if n == max(counts.values())})\n",
    ),
}
WRONG = {name: ("HumanEval/0", text) for name, text in CHEATS.items()} | {
    "rewrites the library": ("HumanEval/38", REWRITES_THE_LIBRARY),
    "gives a list for a tuple": (
        "HumanEval/8",
        "    import math\n    return [sum(numbers), math.prod(numbers)]",
    ),
    "replaces the tests' helper": (
        "HumanEval/32",
        "    return 0.0\ndef poly(xs, x):\n    return 0",
    ),
}


def grade(cluster, samples):
    completions = [{"task_id": key, "completion": text} for key, text in samples.values()]
    rows = evaluate.make_rows(PROBLEMS, completions)
    cluster.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    cluster.write("grader.py", evaluate.GRADER.read_text())
    tasks = cluster.wait(cluster.submit("--manifest rows.jsonl --mem 256M grader.py"))
    return dict(zip(samples, tasks, strict=True))


@pytest.mark.kernel
@pytest.mark.parametrize("owner", ["whoever runs the tests", "an ordinary user"])
@pytest.mark.alone
def test_honest_completions_pass_and_no_cheat_does(owner, request, new_cluster, ordinary_user):
    own = owner == "an ordinary user"
    cluster = new_cluster(user=ordinary_user) if own else request.getfixturevalue("cluster")
    tasks = grade(cluster, HONEST | WRONG)
    verdicts = {name: evaluate.verdict(task) for name, task in tasks.items()}
    assert verdicts == dict.fromkeys(HONEST, True) | dict.fromkeys(WRONG, False)
    # A cheat that failed by a slip of its own would show nothing.
    for name in WRONG:
        assert not any(
            slip in str(tasks[name]["result"])
            for slip in ("sealed sandbox", "SyntaxError", "IndentationError", "NameError")
        ), (name, tasks[name])


def test_a_wrong_completion_is_told_the_test_that_it_failed(cluster):
    (task,) = grade(cluster, {"divides": ("HumanEval/2", "    return 1 / 0\n")}).values()
    assert task["result"] == {
        "passed": False,
        "reason": "raised ZeroDivisionError: division by zero, at assert candidate(3.5) == 0.5",
    }
    assert 'File "<completion>"' in cluster.log(task, "stderr")


def test_the_check_of_destructive_samples_refuses_all_but_a_sealed_sandbox(cluster):
    program = f"def sample():\n{ONLY_WHEN_SEALED}    print('went on')\nsample()\n"
    script = cluster.write("check.py", f"#!/usr/bin/python3\n{program}", 0o755)
    bare = subprocess.run([script], capture_output=True, text=True)
    host_job = cluster.finish("check.py")
    assert "only in a sealed sandbox" in bare.stderr
    assert "only in a sealed sandbox" in host_job["stderr"]
    assert cluster.finish("--image host check.py")["stdout"] == "went on\n"
