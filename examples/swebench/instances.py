"""Small repositories, each with a bug and the tests that show it, and a toolkit with pytest."""

import importlib.metadata
import shutil
import subprocess
from pathlib import Path
from typing import Any

# Where the toolkit's packages appear in a sandbox.
PACKAGES = "/opt/testing"
_PYTEST_PACKAGES = ("pytest", "pluggy", "iniconfig", "packaging", "pygments")
_TEST_COMMAND = f"PYTHONPATH=src:{PACKAGES} python3 -B -m pytest -rA -p no:cacheprovider tests"

_REPOSITORIES = {
    "median": {
        "src/median.py": """\
def median(values):
    ordered = list(values)
    middle = len(ordered) // 2
    return (ordered[middle] + ordered[~middle]) / 2
""",
        "tests/test_median.py": """\
from median import median


def test_usual():
    assert median([1, 2, 3, 4]) == 2.5


def test_reported():
    assert median([9, 1, 5]) == 5
""",
    },
    "slug": {
        "src/slug.py": """\
def slug(title):
    return "-".join(title.lower().split(" "))
""",
        "tests/test_slug.py": """\
from slug import slug


def test_usual():
    assert slug("Hello World") == "hello-world"


def test_reported():
    assert slug(" two  spaces") == "two-spaces"
""",
    },
}


def make_instances(folder: Path) -> list[dict[str, Any]]:
    """A row for each repository, which is made in `folder`."""
    rows = []
    for name, files in _REPOSITORIES.items():
        repository = folder / name
        for path, text in files.items():
            (repository / path).parent.mkdir(parents=True, exist_ok=True)
            (repository / path).write_text(text)
        for arguments in (["init", "--quiet"], ["add", "--all", "--force"]):
            subprocess.run(["git", *arguments], cwd=repository, check=True)
        tests = [f"tests/test_{name}.py::test_{case}" for case in ("usual", "reported")]
        rows.append(
            {
                "instance_id": name,
                "image": "host",
                "workspace": str(repository),
                "repository": "/workspace",
                # The only files that a patch may change.
                "sources": [path for path in files if path.startswith("src/")],
                "test_command": _TEST_COMMAND,
                "must_pass": tests,
            }
        )
    return rows


def make_toolkit(folder: Path) -> Path:
    """pytest, copied from this Python's own, since a sandbox has no network to fetch it from."""
    packages = folder / PACKAGES.lstrip("/")
    try:
        files = [file for name in _PYTEST_PACKAGES for file in importlib.metadata.files(name) or ()]
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit("this example needs pytest: pip install pytest") from None
    for file in files:
        if ".." not in file.parts and Path(file.locate()).exists():
            (packages / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(file.locate(), packages / file)
    return folder
