"""What a node settles before it serves: its settings, and the key that it shows to clients."""

import asyncio
import logging

import msgspec
from msgspec.structs import replace

from dsec import api, briefing
from dsec.config import Config
from dsec.errors import Conflict, StorageFailed, Unavailable
from dsec.files import replace_file
from dsec.home import Home, NodeHome
from dsec.host_credentials import HostCredentials, ask_for_briefing
from dsec.store.interface import Store
from dsec.store.keys import OWNERS
from dsec.store.opening import open_store
from dsec.store.threads import off_loop
from dsec.tls import KeyPair

# Long enough for a controller to restart, or for its standby to take over.
_FIRST_CONTACT_S = 15
_PAUSE_S = 0.5

log = logging.getLogger(__name__)


async def settings_of(home: Home, node: NodeHome, credentials: HostCredentials) -> Config:
    """A node that has joined before starts without the controller, and without the store."""
    last, credentials = briefing.remembered(node), briefing.with_known_urls(credentials, node)
    try:
        told = replace(await _ask(credentials, 0 if last else _FIRST_CONTACT_S), linked_pid=None)
    except (Unavailable, StorageFailed) as error:
        if last is None:
            raise
        log.warning("%s; going by the settings of the last start", error)
        told = last
    settings = briefing.apply(home, node, told)
    store = open_store(home, settings.store)
    try:
        await off_loop(lambda: _check_store(store, told))
    except (Unavailable, StorageFailed) as error:
        if last is None or last.settings.get("store") != told.settings.get("store"):
            raise Unavailable(
                f"{error}; every node needs the cluster's store, so put it in S3 or in a folder"
                " that all hosts mount"
            ) from None
    briefing.remember(node, told)
    return settings


def own_pair(node: NodeHome) -> KeyPair:
    """For a node on the controller's host, which is known by its socket and is not enrolled."""
    try:
        return msgspec.json.decode(node.key_pair.read_bytes(), type=KeyPair)
    except (FileNotFoundError, msgspec.DecodeError):
        from dsec.certificates import self_signed

        pair = self_signed(f"node {node.path.name}")
        replace_file(str(node.key_pair), msgspec.json.encode(pair))
        return pair


async def _ask(credentials: HostCredentials, patience_s: float) -> api.Briefing:
    deadline = asyncio.get_running_loop().time() + patience_s
    while True:
        try:
            return await asyncio.to_thread(ask_for_briefing, credentials)
        except Unavailable:
            if asyncio.get_running_loop().time() >= deadline:
                raise
        await asyncio.sleep(_PAUSE_S)


def _check_store(store: Store, told: api.Briefing) -> None:
    """In any other store, results would be written where no client finds them."""
    if not store.is_marked():
        raise Unavailable(f"this host finds no store at {store.location}")
    if told.store_owner not in {listed.key.rpartition("/")[2] for listed in store.scan(OWNERS)}:
        raise Conflict(f"on this host, {store.location} is the store of another cluster")
