import signal
import subprocess
import sys

import pytest

from dsec import __version__

PROGRAM = """
import click
from dsec.commands.entry import command
from dsec.errors import NotFound

@command("dx")
@click.argument("code")
def main(code):
    return eval(code)

def fail(message):
    raise NotFound(message)

main()
"""
COMMAND = [sys.executable, "-c", PROGRAM]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.mark.parametrize(
    ("argument", "status", "stdout", "stderr"),
    [
        ("3", 3, "", ""),
        ("--version", 0, f"dx (DSec) {__version__}\n", ""),
        (r"fail('no job \x1b[2J')", 1, "", "dx: no job \\x1b[2J\n"),
        ("open('/no/file')", 1, "", "dx: /no/file: No such file or directory\n"),
    ],
)
def test_an_outcome_is_a_status_and_at_most_a_line(argument, status, stdout, stderr):
    done = subprocess.run([*COMMAND, argument], **PIPES)
    assert (done.returncode, done.stdout, done.stderr) == (status, stdout, stderr)


def test_a_usage_error_is_two_lines():
    done = subprocess.run([*COMMAND, "--nope"], **PIPES)
    cause, hint = done.stderr.splitlines()
    assert cause.startswith("dx: No such option")
    assert (done.returncode, hint) == (2, "Try 'dx --help'.")


def test_a_reader_that_leaves_causes_no_message():
    with subprocess.Popen([*COMMAND, "[print(n) for n in range(10**6)]"], **PIPES) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 128 + signal.SIGPIPE)


def test_a_full_disk_under_the_output_is_one_line():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*COMMAND, "print(1)"], **PIPES | {"stdout": full})
    assert (done.returncode, done.stderr) == (1, "dx: No space left on device\n")


def test_ctrl_c_causes_no_traceback():
    code = "__import__('signal').default_int_handler(2, None)"
    done = subprocess.run([*COMMAND, code], **PIPES)
    assert (done.returncode, done.stderr.strip()) == (128 + signal.SIGINT, "")
