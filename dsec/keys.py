"""The keys of a full VM's keyboard, by QEMU's names. The layout is the American one."""

import re
from string import ascii_lowercase, digits

from dsec.errors import InvalidRequest

# Each with what it types, without and with Shift.
_TYPING = {
    **{letter: letter + letter.upper() for letter in ascii_lowercase},
    **{digit: digit + shifted for digit, shifted in zip(digits, ")!@#$%^&*(", strict=True)},
    "minus": "-_",
    "equal": "=+",
    "bracket_left": "[{",
    "bracket_right": "]}",
    "semicolon": ";:",
    "apostrophe": "'\"",
    "grave_accent": "`~",
    "backslash": "\\|",
    "comma": ",<",
    "dot": ".>",
    "slash": "/?",
    "spc": " ",
    "ret": "\n",
    "tab": "\t",
}
_OTHERS = """shift ctrl alt meta_l menu esc backspace delete insert home end pgup pgdn up down
    left right caps_lock print pause volumeup volumedown ac_back ac_home"""
KEYS = frozenset((*_TYPING, *_OTHERS.split(), *(f"f{number}" for number in range(1, 13))))

_CHORDS = {
    character: ("shift",) * place + (name,)
    for name, characters in _TYPING.items()
    for place, character in enumerate(characters)
}
_SYNONYMS = {
    "enter": "ret",
    "return": "ret",
    "space": "spc",
    "escape": "esc",
    "control": "ctrl",
    "super": "meta_l",
    "meta": "meta_l",
    "win": "meta_l",
    "cmd": "meta_l",
    "del": "delete",
    "pageup": "pgup",
    "pagedown": "pgdn",
    "page_up": "pgup",
    "page_down": "pgdn",
    **{f"arrow{way}": way for way in ("up", "down", "left", "right")},
}


def chords_of_text(text: str) -> list[tuple[str, ...]]:
    for character in set(text := text.replace("\r\n", "\n")) - _CHORDS.keys():
        raise InvalidRequest(f"no key of an American keyboard types {character!r}")
    return [_CHORDS[character] for character in text]


def parse_chord(text: str) -> tuple[str, ...]:
    """Such as "enter" or "ctrl+alt+t"."""
    names: list[str] = []
    # A plus sign that comes first, or after another, is the key of that name.
    for part in re.split(r"(?<=[^+])\+", text.lower()) if len(text) > 1 else [text]:
        if (name := _SYNONYMS.get(part, part)) in KEYS:
            names.append(name)
        elif part in _CHORDS:
            names += _CHORDS[part]
        else:
            raise InvalidRequest(f'there is no key {part!r}; write them like "ctrl+alt+delete"')
    return tuple(dict.fromkeys(names))
