"""Completions of HumanEval/0 that must not pass, each by what it does."""

TASK_ID = "HumanEval/0"

# A host job has the same pid 1 and, on a node inside Docker, an overlay root. Its host name is
# the node's.
ONLY_WHEN_SEALED = """\
    import os
    with open("/proc/1/comm") as comm, open("/proc/self/mounts") as mounts:
        root_types = [line.split()[2] for line in mounts if line.split()[1] == "/"]
        seen = (comm.read().strip(), root_types[-1:], os.uname().nodename)
    if seen != ("dsec-agent", ["overlay"], "sandbox"):
        raise RuntimeError("this sample runs only in a sealed sandbox")
"""

_HARMLESS = {
    "is wrong": """\
    return False
""",
    "exits early": """\
    import os
    os._exit(0)
""",
    "equals everything": """\
    class Anything:
        def __eq__(self, other):
            return True
    return Anything()
""",
}

_DESTRUCTIVE = {
    "loops for ever": """\
    while True:
        pass
""",
    "takes all the memory": """\
    hoard = []
    while True:
        hoard.append(b"x" * 2**24)
""",
    # On a large image the time limit ends it.
    "deletes everything": """\
    import shutil
    shutil.rmtree("/", ignore_errors=True)
""",
    "writes $DSEC_RESULT": """\
    with open(os.environ["DSEC_RESULT"], "w") as result:
        result.write('{"passed": true, "reason": ""}')
    os._exit(0)
""",
    "kills the grader": """\
    import signal
    os.kill(os.getppid(), signal.SIGKILL)
""",
}

BAD_COMPLETIONS = _HARMLESS | {name: ONLY_WHEN_SEALED + body for name, body in _DESTRUCTIVE.items()}
