"""The settings of a node on another host: the controller's, under those of its own `dsec.toml`."""

import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from dsec import api
from dsec.config import Config, load_config
from dsec.errors import InvalidRequest
from dsec.files import replace_file
from dsec.home import Home, NodeHome
from dsec.host_credentials import HostCredentials, load_credentials

# No node is told of these, which may hold passwords.
_CONTROLLERS_OWN = ("controller", "database", "burst", "dashboard")


def settings_for_nodes(config: Config) -> dict[str, Any]:
    """Only what is not at its default, so that an older node meets no setting that is new."""
    changed: dict[str, Any] = {}
    for name, default in asdict(Config()).items():
        if name in _CONTROLLERS_OWN or (section := getattr(config, name)) == default:
            continue
        if isinstance(section, Struct):
            section = {k: v for k, v in asdict(section).items() if v != getattr(default, k)}
        changed[name] = msgspec.to_builtins(section)
    return changed


def remembered(node: NodeHome) -> api.Briefing | None:
    """What the node's daemon last started with."""
    try:
        return msgspec.json.decode(node.briefing.read_bytes(), type=api.Briefing)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def remember(node: NodeHome, briefing: api.Briefing) -> None:
    if briefing != remembered(node):  # On a full disk a node must still start.
        replace_file(str(node.briefing), msgspec.json.encode(briefing))


def last_config(home: Home) -> Config:
    """Of any home. It asks no controller, and has no keys to the store."""
    told = None
    if home.credentials.exists():
        told = remembered(home.node(load_credentials(home.credentials, "node").name))
    return load_config(home.config, told.settings if told else None)


def with_known_urls(credentials: HostCredentials, node: NodeHome) -> HostCredentials:
    told = remembered(node)
    urls = [*credentials.urls, *(told.urls if told else ())]
    return replace(credentials, urls=list(dict.fromkeys(urls)))


def apply(home: Home, node: NodeHome, briefing: api.Briefing) -> Config:
    try:
        msgspec.convert(briefing.settings, Config)
    except msgspec.ValidationError as error:
        raise InvalidRequest(
            f"this node can't use the cluster's settings ({error}); is it of an older release?"
        ) from None
    config = load_config(home.config, briefing.settings)
    store = config.store
    has_own_keys = store.credentials_file or store.instance_credentials
    if briefing.store_keys and store.is_s3 and not has_own_keys:
        store = replace(store, credentials_file=str(node.store_keys))
        _write_keys(node.store_keys, *briefing.store_keys)
    return replace(config, store=store)


def _write_keys(path: Path, key_id: str, secret: str, token: str) -> None:
    text = (
        f"[{os.getenv('AWS_PROFILE') or 'default'}]\naws_access_key_id = {key_id}\n"
        f"aws_secret_access_key = {secret}\naws_session_token = {token}\n"
    )
    if not (path.exists() and path.read_text() == text):
        replace_file(str(path), text.encode())
