"""`dsec enrol`: make the key of a node or an ingress, and have the controller certify it."""

import re

from dsec import api
from dsec.cluster.access import Call
from dsec.errors import InvalidRequest
from dsec.host_credentials import HostCredentials

_HINTS = {
    "#": "a host list has no comments",
    "/": 'for the hosts in a file, write "$(cat FILE)"',
    "@": "leave out the user, which `dsec deploy` takes as -l",
    ":": "a port or an IPv6 address goes in the SSH config, under a name",
}


def enrol(call: Call, name: str, hosts: tuple[str, ...] = (), *, replace: bool) -> HostCredentials:
    """With `hosts` it is an ingress, and without them a node."""
    from dsec.certificates import new_key

    check_name(name)
    for host in hosts:
        if not re.fullmatch(r"\w[\w.-]*|[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F:.]*", host, re.ASCII):
            raise InvalidRequest(f"{host!r} is not a host's name or address; give it with no port")
    key, public_key = new_key()
    request = api.Enrolment(
        name=name,
        kind="ingress" if hosts else "node",
        public_key=public_key,
        hosts=hosts,
        replace=replace,
    )
    return HostCredentials.of(request, call(api.ENROL, request), key)


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", name):
        raise InvalidRequest(f"{name!r} is no name; use up to 128 letters, digits, . _ and -")


def expand_hosts(lists: tuple[str, ...]) -> list[str]:
    """From host lists such as node[001-160], each once and in order."""
    import hostlist

    names: list[str] = []
    for text in lists:
        parts = re.findall(r"[^\s,\ufeff]+", text)  # It may be the content of a file.
        try:
            names += hostlist.expand_hostlist(",".join(parts))
        except hostlist.BadHostlist as error:
            raise InvalidRequest(
                f"{text!r} is not a host list such as node[001-160]: {error}"
            ) from None
    if not names:
        raise InvalidRequest("name some hosts, as in node[001-160]")
    for name in names:
        if hint := next((hint for mark, hint in _HINTS.items() if mark in name), None):
            raise InvalidRequest(f"{name!r} is no name for a host; {hint}")
        check_name(name)
    return list(dict.fromkeys(names))
