import codecs

import pytest

from dsec.units import GIB
from libdsec.submission import build_submission

CLEAN = "#!/bin/bash\n#SBATCH --mem=2G\necho 'é' \\\n  done\n"
CRLF = CLEAN.replace("\n", "\r\n")


@pytest.mark.parametrize(
    "saved",
    [
        CRLF.encode(),
        CRLF.encode("utf-8-sig"),
        CRLF.encode("utf-16"),
        CRLF.encode("utf-32"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.replace("\n", "\r").encode(),
        f"\n  \n{CLEAN}".encode(),
    ],
    ids=["crlf", "bom", "utf-16", "utf-32", "big-endian", "no-bom", "cr", "blank-first"],
)
def test_a_script_reads_like_the_clean_one_however_it_was_saved(folder, saved):
    (folder / "job.sh").write_bytes(saved)
    spec = build_submission("job.sh").spec
    assert (spec.script, spec.memory_bytes) == (CLEAN.encode(), 2 * GIB)


def test_other_bytes_reach_the_node_as_they_are(folder):
    body = b"printf 'caf\xe9\rx'\n"
    (folder / "job.sh").write_bytes(body)
    spec = build_submission(folder / "job.sh", ["a b", "--mem"]).spec
    assert (spec.script, spec.name, spec.args) == (body, "job.sh", ("a b", "--mem"))


def test_a_wrapped_command_has_no_directives():
    spec = build_submission(wrap="#SBATCH --nodes=4\ntrue").spec
    assert (spec.script, spec.name) == (b"#!/bin/sh\n#SBATCH --nodes=4\ntrue\n", "wrap")


def test_a_bare_name_is_looked_for_on_path(folder, monkeypatch):
    (folder / "bin").mkdir()
    (folder / "bin/job.sh").write_text("far\n")
    monkeypatch.setenv("PATH", str(folder / "bin"))
    assert build_submission("job.sh").spec.script == b"far\n"
    (folder / "job.sh").write_text("near\n")
    assert build_submission("job.sh").spec.script == b"near\n"


def test_what_is_no_script_is_refused(folder, refusal):
    (folder / "empty.sh").write_text(" \n")
    assert "empty.sh is empty" in refusal("empty.sh")
    assert "missing.sh: No such file" in refusal("missing.sh")
    assert "Is a directory" in refusal(".")
    assert "to run a program, use --wrap" in refusal("/bin/sh")
    assert "too large a script" in refusal("/dev/zero")
    assert "a script or --wrap, not both" in refusal("empty.sh", wrap="true")


def test_one_string_is_not_split_into_letters(folder, refusal):
    (folder / "job.sh").write_text("true\n")
    assert "a list, not one string" in refusal("job.sh", "abc")
