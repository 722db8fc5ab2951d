import pytest

from dsec.errors import InvalidRequest
from dsec.keys import parse_chord


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("Ctrl+Alt+Del", ("ctrl", "alt", "delete")),
        ("ArrowUp", ("up",)),
        ("A", ("shift", "a")),
        ("+", ("shift", "equal")),
        ("ctrl++", ("ctrl", "shift", "equal")),
    ],
)
def test_a_chord_is_read_as_models_write_it(text, keys):
    assert parse_chord(text) == keys


@pytest.mark.parametrize("text", ["entr", "ctrl+", ""])
def test_what_is_no_key_is_refused(text):
    with pytest.raises(InvalidRequest, match="there is no key"):
        parse_chord(text)
