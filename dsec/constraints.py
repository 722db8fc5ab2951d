"""Slurm's syntax for the features that a node must have: `avx512&(ssd|nvme)`.

As in Slurm, `&` and `|` bind equally and are read from left to right. A comma is an `&`.
"""

import re
from collections.abc import Collection
from functools import lru_cache

from dsec.errors import InvalidRequest

_FEATURE = re.compile(r"[\w.=:+/-]+", re.ASCII)
_TOKEN = re.compile(rf"{_FEATURE.pattern}|\S", re.ASCII)
_OPERATORS = ("&", "|")


def check(constraint: str) -> None:
    """Raises InvalidRequest. An empty constraint asks for nothing."""
    _postfix(constraint)


def features_in(constraint: str) -> set[str]:
    return set(_postfix(constraint)).difference(_OPERATORS)


def matches(constraint: str, features: Collection[str]) -> bool:
    values: list[bool] = []
    for token in _postfix(constraint):
        if token == "&":
            values.append(values.pop() & values.pop())
        elif token == "|":
            values.append(values.pop() | values.pop())
        else:
            values.append(token in features)
    return all(values)


@lru_cache(maxsize=1024)
def _postfix(constraint: str) -> tuple[str, ...]:
    def refusal(why: str) -> InvalidRequest:
        return InvalidRequest(f"the constraint {constraint!r} {why}")

    output: list[str] = []
    # For each level of parentheses, the operator that waits for its right side.
    waiting = [""]
    wants_feature = True
    for token in _TOKEN.findall(constraint):
        if token in "*[]":
            raise refusal(f"has {token!r}, which is for jobs of several nodes; a task runs on one")
        if token not in "&|,()" and not _FEATURE.match(token):
            raise refusal(f"has {token!r}; join features with & or |, and group them with ( )")
        if wants_feature == (token in "&|,)"):
            raise refusal(f"lacks {'a feature' if wants_feature else '& or |'} before {token!r}")
        wants_feature = token in "&|,("
        if token == "(":
            waiting.append("")
        elif wants_feature:
            waiting[-1] = token.replace(",", "&")
        else:
            if token != ")":
                output.append(token)
            elif len(waiting) == 1:
                raise refusal("closes a parenthesis that it never opened")
            else:
                waiting.pop()
            output += waiting[-1]
    if len(waiting) > 1:
        raise refusal("leaves a parenthesis open")
    if wants_feature and output:
        raise refusal("lacks a feature at its end")
    return tuple(output)
