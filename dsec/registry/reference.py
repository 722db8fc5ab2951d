"""References to images, by Docker's rules: [REGISTRY/]REPOSITORY[:TAG][@DIGEST]."""

import re
from typing import NamedTuple

from dsec.errors import InvalidRequest

DOCKER_HUB = "docker.io"
_DOCKER_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")
_MAX_NAME_LENGTH = 255

_LABEL = r"[a-zA-Z0-9](?:[a-zA-Z0-9-]*[a-zA-Z0-9])?"
_REGISTRY = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-fA-F:]+\])(?::([0-9]{{1,5}}))?")
_PART = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Reference(NamedTuple):
    registry: str
    repository: str
    # Empty only beside a digest, which is what counts if there are both.
    tag: str
    digest: str = ""

    def __str__(self) -> str:
        tag, digest = self.tag and f":{self.tag}", self.digest and f"@{self.digest}"
        return f"{self.registry}/{self.repository}{tag}{digest}"


def parse_reference(text: str) -> Reference:
    """`python` is docker.io/library/python:latest. A `docker://` in front is allowed."""

    def refuse(why: str) -> InvalidRequest:
        return InvalidRequest(f"{text[:300]!r} is not an image reference: {why}")

    name, at, digest = text.removeprefix("docker://").partition("@")
    if at and not _DIGEST.fullmatch(digest):
        raise refuse("a digest is sha256: and 64 hexadecimal digits")
    tag = "" if at else "latest"
    if ":" in name.rpartition("/")[2]:
        name, _, tag = name.rpartition(":")
        if not _TAG.fullmatch(tag):
            raise refuse("a tag is up to 128 letters, digits, dots, dashes and underscores")
    if len(name) > _MAX_NAME_LENGTH:
        raise refuse(f"its name is longer than {_MAX_NAME_LENGTH} characters")

    registry, slash, repository = name.partition("/")
    if not slash or not (re.search(r"[.:A-Z]", registry) or registry == "localhost"):
        registry, repository = DOCKER_HUB, name
    if not (match := _REGISTRY.fullmatch(registry)) or int(match[1] or 0) > 65535:
        raise refuse(f"{registry!r} is not a HOST or HOST:PORT")
    if not all(map(_PART.fullmatch, repository.split("/"))):
        raise refuse("a repository is lower-case letters and digits, joined by . _ - or /")
    registry = registry_name(registry)
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return Reference(registry, repository, tag, digest)


def registry_name(address: str) -> str:
    """The HOST or HOST:PORT by which references name the registry at a host or URL."""
    host = address.rpartition("://")[2].partition("/")[0].lower()
    return DOCKER_HUB if host in _DOCKER_HUB_ALIASES else host
