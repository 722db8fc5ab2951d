"""`.importlinter` holds the table of who may import whom, through the symlinks in `dsec/`."""

import re
import subprocess
from pathlib import Path

from tests.support.accounts import BIN

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "commands": {"libdsec"},
    "libdsec": set(),
    "dsecctld": {"scheduler"},
    "scheduler": set(),
    "dsecslurmd": {"backends", "fsmount", "qos"},
    "backends": {"fsmount", "qos"},
    "fsmount": set(),
    "qos": set(),
    "contrib": {"libdsec", "commands"},
    "dsec": set(),
}


def package(folder):
    return folder if folder in ("dsec", "libdsec") else f"dsec.{folder}"


def test_the_table_has_every_part():
    linked = {path.name for path in (ROOT / "dsec").iterdir() if path.is_symlink()}
    assert linked | {"dsec", "libdsec"} == set(MAY_IMPORT)


def test_exactly_the_imports_outside_the_table_are_refused(tmp_path):
    for folder in MAY_IMPORT:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "__init__.py").touch()
        (tmp_path / folder / "offered.py").touch()
        imports = "".join(f"import {package(other)}.offered\n" for other in MAY_IMPORT)
        (tmp_path / folder / "greedy.py").write_text(imports)
    for folder in set(MAY_IMPORT) - {"dsec", "libdsec"}:
        (tmp_path / "dsec" / folder).symlink_to(f"../{folder}")

    done = subprocess.run(
        [BIN / "lint-imports", "--no-cache", "--config", ROOT / ".importlinter"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 1
    assert set(re.findall(r"([\w.]+)\.greedy\s+->\s+([\w.]+)\.offered", done.stdout)) == {
        (package(importer), package(imported))
        for importer, allowed in MAY_IMPORT.items()
        for imported in set(MAY_IMPORT) - allowed - {importer, "dsec"}
    }
