"""The problem: a script that should print the most frequent word of its input, and does not."""

from libdsec import LimitExceeded, Sandbox, SandboxOSError

FOLDER = "/workspace"
SOLUTION = f"{FOLDER}/top_word.sh"
PROMPT = f"{SOLUTION} should print the most frequent word of its input, in lower case. Fix it."

FILES = {
    SOLUTION: "tr -cs '[:alpha:]' '\\n' | uniq -c | sort -rn | awk 'NR == 1 { print $2 }'\n",
    f"{FOLDER}/check.sh": (
        'got=$(echo "b a c a d a" | sh top_word.sh)\n'
        '[ "$got" = a ] && echo ok || { echo "expected a, got $got"; exit 1; }\n'
    ),
}
# The answers never enter a sandbox, so no policy can read them or edit the comparison.
HIDDEN_CASES = {
    "so so good": "so",
    "one two three two four two": "two",
    "up, down, up, zig, up, zag": "up",
    "The cat and THE dog and tHe end": "the",
}
_MAX_SOLUTION_BYTES = 64 * 1024


async def set_up(sandbox: Sandbox) -> None:
    for path, text in FILES.items():
        await sandbox.write_file(path, text)


async def solution_in(sandbox: Sandbox) -> bytes:
    try:
        return await sandbox.read_file(SOLUTION, max_bytes=_MAX_SOLUTION_BYTES)
    except (SandboxOSError, LimitExceeded):
        return b""  # The policy removed it, or left something else in its place.


async def reward(grader: Sandbox, solution: bytes) -> float:
    """The share of the hidden cases that pass, in a fresh sandbox that gets the solution alone."""
    await grader.write_file(SOLUTION, solution)
    passed = 0
    for text, answer in HIDDEN_CASES.items():
        result = await grader.exec(["sh", SOLUTION], stdin=text, timeout=10)
        passed += result.exit_code == 0 and result.stdout.strip() == answer
    return passed / len(HIDDEN_CASES)
