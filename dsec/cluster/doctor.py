"""`dsec doctor`: what this host can do, what it can't, and how to fix that."""

import sys

import msgspec

from dsec.api import Finding
from dsec.briefing import last_config
from dsec.cluster import programs, store, systemd
from dsec.errors import DSecError
from dsec.home import Home


def examine(home: Home) -> list[Finding]:
    """Changes nothing, and works whether or not the cluster runs."""
    config = _config(home)
    # The probe reads the config too, and could only say the same again.
    rest = [*_store(home), *_host(home)] if config.verdict == "ok" else []
    return [config, *rest, *_logout()]


def _config(home: Home) -> Finding:
    try:
        last_config(home)
    except DSecError as error:
        fix = "correct that, or remove the file to get the defaults"
        return Finding(topic="config", verdict="invalid", detail=str(error), fix=fix)
    state = "is valid" if home.config.exists() else "does not exist yet, so the defaults hold"
    return Finding(topic="config", verdict="ok", detail=f"{home.config} {state}")


def _store(home: Home) -> list[Finding]:
    """A node that has joined another host's cluster checks its store at each start."""
    return [] if home.credentials.exists() else [store.examine(home)]


def _host(home: Home) -> list[Finding]:
    if sys.platform != "linux":
        fix = "set DSEC_URL and DSEC_TOKEN to use a cluster on another machine"
        return [Finding(topic="node", verdict="missing", detail="nodes need Linux", fix=fix)]
    try:
        return msgspec.json.decode(programs.probe_node(home), type=list[Finding])
    except (DSecError, msgspec.DecodeError) as error:
        return [Finding(topic="node", verdict="missing", detail=str(error))]


def _logout() -> list[Finding]:
    if not systemd.stops_at_logout():
        return []
    detail = "systemd stops the cluster and its sandboxes when your last login ends"
    return [Finding(topic="logout", verdict="limited", detail=detail, fix="loginctl enable-linger")]
