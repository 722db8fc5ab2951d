import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsec.commands.display import inert, print_csv, print_json, print_json_list, print_table

ACTIVE = "a\x1b[2J\x9b\u202e\r\nb\x7f"


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(max_codepoint=0x2100) | st.characters(categories=["Cc", "Cs"])))
def test_inert_text_has_no_control_character(text):
    assert not {unicodedata.category(each) for each in inert(text)} & {"Cc", "Cs", "Zl", "Zp"}


def test_escape_codes_are_spelt_out_and_other_text_is_kept():
    assert inert(ACTIVE) == r"a\x1b[2J\x9b\u202e\r\nb\x7f"
    assert inert("naïve 评测\u00a0C:\\x") == "naïve 评测\u00a0C:\\x"


def test_a_table_leaves_what_looks_like_a_number_alone(capsys):
    print_table(["ID", "NAME"], [["12_3", "1e5"], ["007", None]])
    assert capsys.readouterr().out == "ID    NAME\n12_3  1e5\n007\n"


@pytest.mark.parametrize("show_headers", [True, False])
def test_a_long_table_is_laid_out_like_a_short_one(capsys, show_headers):
    rows = [["12_3", ACTIVE, 1.5], ["1", "", None]]
    print_table(["ID", "NAME", "X"], rows, show_headers=show_headers)
    short = capsys.readouterr().out.splitlines()
    print_table(["ID", "NAME", "X"], rows * 500, show_headers=show_headers)
    assert capsys.readouterr().out.splitlines() == short + short[-2:] * 499


def test_one_huge_cell_does_not_pad_the_other_rows(capsys):
    print_table(["A", "B"], [["x" * 10**5, "y"], ["x", "y"]])
    assert len(capsys.readouterr().out) < 10**5 + 1000


@pytest.mark.parametrize("count", [0, 1, 2500])
def test_a_streamed_list_is_one_json_value(capsys, count):
    print_json_list({"n": n} for n in range(count))
    assert json.loads(capsys.readouterr().out) == [{"n": n} for n in range(count)]


def test_json_is_exact_and_harmless_on_a_terminal(capsys):
    print_json(ACTIVE)
    printed = capsys.readouterr().out
    assert json.loads(printed) == ACTIVE
    assert printed.rstrip("\n").isprintable()


def test_csv_holds_no_formula_and_keeps_numbers_and_line_breaks(capsys):
    print_csv(["=h"], [["=1+1"], [" @SUM(1)"], ["-1+2"], [-1.5], ["-3"], ['a,"b"\nc'], ["\r=1"]])
    cells = [cell for (cell,) in csv.reader(io.StringIO(capsys.readouterr().out))]
    assert cells == ["'=h", "'=1+1", "' @SUM(1)", "'-1+2", "-1.5", "-3", 'a,"b"\nc', r"\r=1"]
