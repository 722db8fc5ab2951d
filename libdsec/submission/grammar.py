"""Splits words into flags and values by sbatch's rules, which are those of getopt_long."""

from collections import deque
from collections.abc import Container, Iterator

from dsec.errors import InvalidRequest
from libdsec.submission import sbatch_flags
from libdsec.submission.options import FLAGS

_OWN = {key.replace("_", "-"): flag for key, flag in FLAGS.items()}
_SBATCH = sbatch_flags.arities(sbatch_flags.SHARED + sbatch_flags.HARMLESS + sbatch_flags.REFUSED)
_ARITIES = _SBATCH | {
    name: "?" if flag.bare_value else "=" if flag.metavar else "" for name, flag in _OWN.items()
}
_LETTERS = sbatch_flags.LETTERS | {flag.letter: name for name, flag in _OWN.items() if flag.letter}


class UnknownFlag(InvalidRequest):
    def __init__(self, flag: str) -> None:
        super().__init__(f"dsub has no {flag}")
        self.flag = flag


def take_flags(
    words: deque[str], switches: Container[str] = ()
) -> Iterator[tuple[str, str | None]]:
    """Take the leading flags off `words`. Each is its full name, with no dashes, and its value.

    `switches` are flags of the command's own, such as `--pty`.
    """
    while words and words[0].startswith("-") and words[0] != "-":
        word = words.popleft()
        if word == "--":
            return
        if word in switches:
            yield word.removeprefix("--"), None
            continue
        if word.startswith("--"):
            typed, equals, value = word[2:].partition("=")
            name = _full_name(typed)
            yield name, _value(name, value if equals else None, words)
            continue
        for end, letter in enumerate(word[1:], start=2):
            if letter not in _LETTERS:
                raise UnknownFlag(f"-{letter}")
            name = _LETTERS[letter]
            if _ARITIES[name]:
                yield name, _value(name, word[end:] or None, words)
                break
            yield name, None


def _full_name(typed: str) -> str:
    if typed in _ARITIES:
        return typed
    matches = sorted(name for name in _SBATCH if typed and name.startswith(typed))
    if not matches:
        raise UnknownFlag(f"--{typed}")
    if len(matches) > 1:
        raise InvalidRequest(f"--{typed} is ambiguous: it could be --{', --'.join(matches)}")
    return matches[0]


def _value(name: str, joined: str | None, words: deque[str]) -> str | None:
    if joined is not None:
        if not _ARITIES[name]:
            raise InvalidRequest(f"--{name} takes no value")
        return joined
    if _ARITIES[name] != "=":
        return _OWN[name].bare_value if name in _OWN else None
    if not words:
        raise InvalidRequest(f"--{name} needs a value")
    return words.popleft()
