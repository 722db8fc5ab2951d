"""Runs commands on a host with paramiko, by the user's own SSH config, agent and known hosts.

OpenSSH's `ssh -G` and `ssh-keygen -F` read those files, so that `Include`, `Match`, wildcards and
hashed names mean what they do to `ssh`. Nothing here ever prompts.
"""

import getpass
import logging
import os
import re
import shlex
import socket
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import paramiko

from dsec.errors import InvalidRequest, PermissionDenied, Unavailable, Unsupported

_CONNECT_TIMEOUT_S = 30
# Longer than any step takes without a word, as when a node finds all its sandboxes again.
_SILENCE_TIMEOUT_S = 600
_KEEPALIVE_S = 30
_MAX_OUTPUT_BYTES = 64 * 1024
_FAILURES = (paramiko.SSHException, OSError, EOFError)

# It logs each failure with a traceback, and then raises it.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


class Shell:
    def __init__(self, transport: paramiko.Transport) -> None:
        self._transport = transport

    def run(self, command: list[str], pieces: Iterable[bytes]) -> tuple[int, str]:
        """Its exit status, and the end of what it wrote to both streams."""
        try:
            with self._transport.open_session(timeout=_CONNECT_TIMEOUT_S) as channel:
                channel.settimeout(_SILENCE_TIMEOUT_S)
                channel.set_combine_stderr(True)
                channel.exec_command(shlex.join(command))
                try:
                    for piece in pieces:
                        channel.sendall(piece)
                    channel.shutdown_write()
                except OSError:
                    if not channel.closed:  # Else it has ended early, and says why.
                        raise
                said = b""
                while piece := channel.recv(_MAX_OUTPUT_BYTES):
                    said = (said + piece)[-_MAX_OUTPUT_BYTES:]
                if (status := channel.recv_exit_status()) < 0:
                    raise EOFError("it ended with no exit status")
                return status, said.decode(errors="replace")
        except _FAILURES as error:
            raise Unavailable(f"the SSH connection failed: {_cause(error)}") from None


@contextmanager
def connect(host: str, flags: list[str]) -> Iterator[Shell]:
    """`flags` are those of `ssh`."""
    settings = _Settings(host, flags)
    with ExitStack() as stack:
        try:
            transport = stack.enter_context(paramiko.Transport(_open(settings, stack)))
            _check_host_key(transport, settings)
            _log_in(transport, settings)
        except _FAILURES as error:
            where = f"{settings['hostname']} port {settings['port']}"
            raise Unavailable(f"no SSH connection to {where}: {_cause(error)}") from None
        transport.set_keepalive(_KEEPALIVE_S)
        yield Shell(transport)


class _Settings:
    def __init__(self, host: str, flags: list[str]) -> None:
        self.host, self.flags = host, flags
        done = _openssh("ssh", "-G", *flags, "--", host)
        if done.returncode:
            raise InvalidRequest(f"ssh: {' '.join(done.stderr.split())}")
        self.all: dict[str, list[str]] = defaultdict(list)
        for line in done.stdout.splitlines():
            key, _, value = line.partition(" ")
            self.all[key].append(value)

    def __getitem__(self, key: str) -> str:
        value = next(iter(self.all[key]), "")
        return "" if value == "none" else value

    @property
    def timeout_s(self) -> int:
        return int(self["connecttimeout"] or 0) or _CONNECT_TIMEOUT_S

    def expanded(self, text: str) -> str:
        tokens = {"h": self["hostname"], "p": self["port"], "r": self["user"], "n": self.host}
        tokens |= {"d": str(Path.home()), "u": getpass.getuser(), "%": "%"}
        return os.path.expanduser(re.sub("%(.)", lambda m: tokens.get(m[1], m[0]), text))


def _open(settings: _Settings, stack: ExitStack) -> socket.socket:
    address = settings["hostname"], int(settings["port"])
    if jumps := settings["proxyjump"]:
        earlier, _, last = jumps.rpartition(",")
        config = settings.flags[:2] if settings.flags[:1] == ["-F"] else []
        proxy = ["ssh", *config, "-o", "BatchMode=yes", *(["-J", earlier] if earlier else [])]
        proxy += ["-W", "[{}]:{}".format(*address), f"ssh://{last}"]
    elif settings["proxycommand"]:
        proxy = ["sh", "-c", f"exec {settings.expanded(settings['proxycommand'])}"]
    else:
        return stack.enter_context(socket.create_connection(address, settings.timeout_s))
    ours, theirs = socket.socketpair()
    with theirs:
        end = theirs.fileno()
        process = stack.enter_context(subprocess.Popen(proxy, stdin=end, stdout=end))
    stack.callback(process.kill)
    return stack.enter_context(ours)


def _check_host_key(transport: paramiko.Transport, settings: _Settings) -> None:
    name, port = settings["hostname"], settings["port"]
    name = settings["hostkeyalias"] or (name if port == "22" else f"[{name}]:{port}")
    own_files = [settings.expanded(text) for text in settings["userknownhostsfile"].split()]
    marked: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for file in filter(os.path.isfile, [*own_files, *settings["globalknownhostsfile"].split()]):
        for line in _openssh("ssh-keygen", "-F", name, "-f", file).stdout.splitlines():
            if (words := line.split()) and line[0] != "#":
                marker = words.pop(0) if line[0] == "@" else ""
                marked[marker].add((words[1], words[2]))
    kinds, options = {kind for kind, _ in marked[""]}, transport.get_security_options()
    options.key_types = sorted(
        options.key_types, key=lambda kind: re.sub(r"rsa-sha2-\d+", "ssh-rsa", kind) not in kinds
    )
    transport.banner_timeout = transport.handshake_timeout = settings.timeout_s
    transport.start_client(timeout=settings.timeout_s)
    key = transport.get_remote_server_key()
    shown = key.get_name(), key.get_base64()
    if shown in marked["@revoked"]:
        raise PermissionDenied(f"the host key of {name} is revoked in your known hosts")
    if shown in marked[""]:
        return
    if marked[""]:
        raise PermissionDenied(
            f"the host key of {name}, {key.fingerprint}, is not the one in your known hosts"
        )
    if settings["stricthostkeychecking"] not in ("accept-new", "false"):
        raise PermissionDenied(
            f"the host key of {name}, {key.fingerprint}, is not in your known hosts; add it, or"
            " set `StrictHostKeyChecking accept-new` in your SSH config"
        )
    for file in own_files[:1]:
        Path(file).parent.mkdir(mode=0o700, exist_ok=True)
        with open(file, "a+b", buffering=0) as known:
            known.seek(max(known.tell() - 1, 0))
            start = "" if known.read(1) in (b"", b"\n") else "\n"
            known.write(f"{start}{name} {' '.join(shown)}\n".encode())


def _log_in(transport: paramiko.Transport, settings: _Settings) -> None:
    files = [Path(settings.expanded(text)) for text in settings.all["identityfile"]]
    with closing(paramiko.Agent()) as agent:
        keys: list[paramiko.PKey] = list(agent.get_keys())
        if settings.all["identityagent"] == ["none"]:
            keys = []
        elif settings["identitiesonly"] == "yes":
            halves = [Path(f"{str(file).removesuffix('.pub')}.pub") for file in files]
            named = " ".join(half.read_text() for half in halves if half.is_file())
            keys = [key for key in keys if key.get_base64() in named]
        for file in files:
            # One that is missing, or that has a passphrase and so is for the agent.
            with suppress(*_FAILURES, TypeError, ValueError, paramiko.pkey.UnknownKeyType):
                keys.append(paramiko.PKey.from_path(file))
        for key in keys:
            with suppress(paramiko.AuthenticationException):
                transport.auth_publickey(settings["user"], key)
            if transport.is_authenticated():
                return
    raise PermissionDenied(
        f"{settings['user']} can't log in with any of {len(keys)} keys from the agent and"
        " IdentityFile; one with a passphrase needs `ssh-add`"
    )


def _openssh(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
        )
    except FileNotFoundError:
        raise Unsupported(f"{command[0]} is missing; install OpenSSH's client") from None


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
