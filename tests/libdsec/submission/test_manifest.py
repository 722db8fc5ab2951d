import csv
import gzip
import io
import json
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsec.errors import DSecError
from dsec.units import GIB, KIB, MIB
from libdsec.submission import build_submission
from libdsec.submission.manifest import rows as rows_module
from libdsec.submission.manifest import source

pytestmark = pytest.mark.filterwarnings("error")
in_one_folder = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)

ROWS = [
    {"id": "007", "code": 'def f():\n\n    return "a", 1; 2', "by": "José"},
    {"id": "1.50", "code": " $(touch x) ", "by": ""},
]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


CSV = table()
JSONL = "".join(f"{json.dumps(row)}\n" for row in ROWS)


def save(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def read(name, content, **options):
    submission = build_submission(wrap="true", manifest=save(name, content), **options)
    return [json.loads(bytes(row.data)) for row in submission.rows]


SAVED = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "excel.csv": table(lineterminator="\r\n"),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "blank-rows.csv": "\n,,\n" + table(lineterminator="\n\n,,\n  \n"),
    "empty-columns.csv": table(lineterminator=",,\n"),
    "no-last-newline.csv": CSV.rstrip("\n"),
    "tabs.tsv": table(delimiter="\t"),
    "unicode.txt": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "packed.CSV.gz": gzip.compress(CSV.encode()),
    "clean.jsonl": JSONL,
    "windows.jsonl": JSONL.replace("\n", "\r\n \r\n").encode("utf-16"),
    "joined.jsonl": "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    "packed.jsonl": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "no-suffix": JSONL,
}


@pytest.mark.parametrize("name", SAVED)
def test_a_manifest_gives_the_same_rows_however_it_was_saved(name):
    assert read(name, SAVED[name]) == ROWS


def test_line_breaks_in_values_follow_a_file_that_was_converted_to_crlf():
    with pytest.warns(UserWarning, match="CRLF line ends throughout"):
        assert read("m.csv", CSV.replace("\n", "\r\n")) == ROWS
    assert read("m.csv", 'a,b\n"x\r\ny",z\n') == [{"a": "x\r\ny", "b": "z"}]


@pytest.mark.parametrize(
    "title", ["Sweep 3\n", "Sweep 3,,\n,,\n", "Sweep, May\n\n", "A\nB b\n\n", "# by a, b, c, d\n"]
)
@pytest.mark.parametrize("separator", [",", ";"])
def test_a_title_above_the_header_is_skipped_with_a_warning(title, separator):
    text = title.replace(",,", separator * 2) + table(delimiter=separator)
    line = title.count("\n") + 1
    with pytest.warns(UserWarning, match=f"taking line {line} as the header"):
        assert read("m.csv", text) == ROWS


def test_a_table_of_one_column_is_not_split():
    text = 'code\nx = 1; y = 2\n\n""\n"a, b"\n'
    assert read("m.csv", text) == [{"code": "x = 1; y = 2"}, {"code": ""}, {"code": "a, b"}]
    with pytest.warns(UserWarning, match="taking line 3 as the header"):
        assert read("m.csv", "My sweep\n\ncode\npass\n") == [{"code": "pass"}]


def test_the_columns_that_flags_name_settle_a_doubtful_table():
    assert read("m.csv", "a;b,c\n1;2,5\n", input="b,c:x") == [{"a": "1", "b,c": "2,5"}]
    assert read("m.csv", "cmd\nls;id\ncd;ls\n", input="cmd:x") == [
        {"cmd": "ls;id"},
        {"cmd": "cd;ls"},
    ]


def test_tables_as_tools_and_people_write_them():
    assert read("m.csv", ",a\n0,x\n") == [{"": "0", "a": "x"}]
    assert read("m.csv", 'a, b\n1, "x, y"\n') == [{"a": "1", "b": "x, y"}]
    assert read("m.tsv", "a,b\tc\n1,2\t3\n") == [{"a,b": "1,2", "c": "3"}]
    with pytest.warns(UserWarning, match="line 3 looks like a row of totals"):
        assert len(read("m.csv", "a,n\nx,1\nTotal,1\n")) == 2


BAD = [
    ("m.csv", 'a,b,c,d\n"1\n",2,3,4\n\n1,2,3\n', "line 5: 3 fields, but the header has 4"),
    ("m.csv", "a,b\nx,y,z\nu,v,w\n", "line 2: 3 fields, but the header has 2"),
    ("m.csv", "Title\na;b\n1;2\n3\n", "line 4: 1 field, but the header has 2"),
    ("m.csv", 'a,b\n1,2\n3,"x\n4,y\n', "line 3: a quote is never closed"),
    ("m.csv", 'a,b\n1,"x"y\n', "line 2: text follows a closing quote"),
    ("m.csv", "a,b,a\n1,2,3\n", "line 1: the header has 'a' more than once"),
    ("m.csv", "a,,c\n1,2,3\n", "line 2: column 2 has a value, but no name"),
    ("m.csv", "a,b\n1,2\na,b\n3,4\n", "line 3: the header is repeated"),
    ("m.csv", "1,2\n3,4\n", "line 1: numbers, where a header should name the columns"),
    ("m.csv", "a;b,c\n1;2,5\n", "line 1: both ',' and ';' could separate the columns"),
    ("m.csv", "cmd\nls;id\ncd;ls\n", "line 1 could be a title, or the header of one column"),
    ("m.csv", b"a,b\n1,Jos\xe9\n", "line 2: the byte 0xe9 is not UTF-8"),
    ("m.csv", "a,b\n1,2\n".encode("utf-16")[:-1], "line 2: not valid UTF-16"),
    ("m.csv", "a,b\n", "has no rows"),
    ("m.csv", "", "has no rows"),
    ("m.xlsx", b"PK\x03\x04\xff", "is a zip archive or an Excel workbook"),
    ("m.gz", gzip.compress(JSONL.encode())[:-9], "is a damaged gzip file"),
    ("m.jsonl", '{}\n\n{"a": }\n', "line 3: not valid JSON at column 7"),
    ("m.jsonl", '{}\n{"a": "cut', "line 2: not valid JSON at column 7: Unterminated string"),
    ("m.jsonl", "{}\n[1]\n", "line 2: a row must be a JSON object"),
    ("m.jsonl", '{"NaN": NaN}\n', "line 1: NaN is not valid JSON"),
    ("m.jsonl", '{"a": "\\ud83d"}\n', "line 1: a string has half of a surrogate pair"),
    ("m.jsonl", '{"a":' + "[" * 100_000, "line 1: the JSON is nested too deeply"),
    ("m.jsonl", '{\n"a": 1\n}\n', "line 1: not valid JSON"),
    ("m.json", '[\n{"a":\n1},\n1\n]', "line 4: a row must be a JSON object"),
    ("m.json", '[\n{"a": 1},\n{"a" 1}\n]', "line 3: not valid JSON"),
    ("m.json", '{"rows": [{"a": 1}]}', "line 1: one object that holds others"),
    ("m.json", "[]", "has no rows"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_what_is_bad_or_ambiguous_is_named_by_line_and_cause(refusal, name, content, message):
    assert refusal(manifest=save(name, content)).startswith(f"{name} {message}")


def test_json_values_are_passed_on_byte_for_byte():
    row = b'{"big":' + b"9" * 5000 + b',"exact":0.10,"huge":1e999,"text":"\\u0000\xe2\x80\xa8"}'
    for name, content in (("m.jsonl", row), ("m.json", b"[" + row + b"]"), ("m.json", row)):
        (only,) = build_submission(wrap="true", manifest=save(name, content)).rows
        assert bytes(only.data) == row


def test_a_field_may_hold_megabytes():
    rows = [{"id": "1", "text": 'a,"b"\n' * MIB}]
    assert read("m.csv", table(rows)) == rows


def test_a_manifest_may_be_a_pipe():
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as pipe:
            pipe.write(gzip.compress(JSONL.encode()))
        assert build_submission(wrap="true", manifest=f"/dev/fd/{reader}").spec.array == "0-1"


def test_a_small_file_cannot_unpack_without_bound(refusal, monkeypatch):
    for module in (source, rows_module):
        monkeypatch.setattr(module, "MAX_MANIFEST_BYTES", MIB)
    assert "holds more than 1M" in refusal(manifest=save("m.gz", gzip.compress(b" " * MIB) * 8192))
    assert "holds more than 1M" in refusal(manifest="/dev/zero")
    assert "are over 1M" in refusal(manifest=save("m.csv", "a" * KIB + "\n" + "1\n" * 2000))


def test_an_array_picks_rows_by_index(refusal):
    rows = [{"n": n} for n in range(5)]
    picked = build_submission(wrap="true", manifest=iter(rows), array="4,1%2")
    assert (picked.spec.array, picked.spec.throttle) == ("1,4", 2)
    assert [bytes(row.data) for row in picked.rows] == [b'{"n":1}', b'{"n":4}']
    whole = build_submission(wrap="true", manifest=rows, array="%2").spec
    assert (whole.array, whole.throttle) == ("0-4", 2)
    assert "names row 5, but the manifest has 0 to 4" in refusal(manifest=rows, array="3-5")


def test_limits_come_from_columns():
    rows = [{"mem": "2G", "s": 5}, {"mem": 512.0, "s": "1.5"}]
    built = build_submission(wrap="true", manifest=rows, mem="{mem}", time="{s}s")
    limits = [(row.memory_bytes, row.time_limit_s) for row in built.rows]
    assert limits == [(2 * GIB, 5), (512 * MIB, 2)]
    assert (built.spec.memory_bytes, built.spec.time_limit_s) == (None, None)


def test_a_row_must_have_what_the_flags_take_from_it(refusal):
    name = save("m.json", '[\n{"t": 1, "code": ""},\n{"t": null}]')
    assert refusal(manifest=name, input="code:x") == (
        "m.json line 3: there is no column 'code'; the row has 't'"
    )
    assert refusal(manifest=name, time="{t}").startswith("m.json line 3: --time {t}: 'null' is not")


def test_python_rows_that_json_would_change_are_refused(refusal):
    assert "row 1 can't be JSON" in refusal(manifest=[{}, {"a": float("nan")}])
    assert "row 0 can't be JSON: it holds a value of type bytes" in refusal(manifest=[{"a": b""}])
    assert "row 0 is str, not a dict" in refusal(manifest=["a"])
    assert "a path or a list of dicts" in refusal(manifest={"a": 1})


@in_one_folder
@given(
    st.lists(st.text('ab ,;|\t"\n\r\0é#'), min_size=1, max_size=5),
    st.sampled_from([",", ";", "\t"]),
)
def test_any_text_survives_a_table(texts, separator):
    rows = [{"id": str(at), "text": text} for at, text in enumerate(texts)]
    assert read("m.csv", table(rows, delimiter=separator, quoting=csv.QUOTE_ALL)) == rows


@pytest.mark.filterwarnings("ignore::UserWarning")
@in_one_folder
@given(st.text('a1 ,;\t"\n\r\0{}[]:\\'), st.sampled_from(["m.csv", "m.json", "m.jsonl"]))
def test_any_file_gives_objects_or_an_error_that_names_it(text, name):
    try:
        outcome = {type(row) for row in read(name, text)}
    except DSecError as error:
        outcome = str(error).split()[0]
    assert outcome in ({dict}, name)
