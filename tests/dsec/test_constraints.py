import pytest

from dsec import constraints
from dsec.errors import InvalidRequest


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ("", True),
        ("ssd", True),
        ("SSD", False),
        ("ssd&arm", False),
        ("ssd,x86-64", True),
        ("arm|ssd", True),
        ("ssd|arm&gpu", False),
        ("ssd|(arm&gpu)", True),
        ("((arm | ssd) & (x86-64))", True),
        ("(" * 5000 + "ssd" + ")" * 5000, True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_matching(constraint, expected):
    assert constraints.matches(constraint, {"ssd", "x86-64"}) is expected


@pytest.mark.parametrize(
    ("constraint", "why"),
    [
        ("ssd*2", "several nodes"),
        ("[a|b]", "several nodes"),
        ("!ssd", "has '!'"),
        ("a&&b", "lacks a feature before '&'"),
        ("a b", "lacks & or | before 'b'"),
        ("()", "lacks a feature before '\\)'"),
        ("a|", "at its end"),
        ("(a", "open"),
        ("a)", "never opened"),
    ],
)
def test_a_refusal_says_what_is_wrong(constraint, why):
    with pytest.raises(InvalidRequest, match=why.replace("|", "\\|")):
        constraints.check(constraint)
