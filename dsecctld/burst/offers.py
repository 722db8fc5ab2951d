"""What a pool's nodes offer. Those that are off count too, so that jobs can ask for them."""

from typing import get_args

from msgspec.structs import replace

from dsec.config import Config
from dsec.link import Heartbeat, Offer
from dsec.spec import Backend

# No user has this id, so no task that touches the host's files is placed there.
_NOBODY = -1


def as_member(config: Config, node: str, offer: Offer) -> Offer:
    """What a node says of itself, with what its pool says of it."""
    if (name := config.pool_of(node)) is None:
        return offer
    only_uid = offer.only_uid if config.burst[name].has_users_files else _NOBODY
    return replace(offer, features=tuple(dict.fromkeys((*offer.features, name))), only_uid=only_uid)


def as_members_word(config: Config, node: str, heartbeat: Heartbeat) -> Heartbeat:
    """A pool may lie far from the store, and lose it while all other nodes have it."""
    if heartbeat.store_outage and not heartbeat.problem and config.pool_of(node):
        return replace(heartbeat, problem="it takes no task without the store")
    return heartbeat


def promised(config: Config, name: str, node: str) -> Offer:
    """Until one of the pool's nodes has joined, it is taken to have every backend."""
    pool, traits = config.burst[name], config.traits_of(node)
    offer = Offer(
        cpu_millis=pool.cpus * 1000,
        memory_bytes=pool.memory_bytes,
        backends=get_args(Backend),
        features=traits.features,
        gres=traits.gres,
        latency_classes="unknown",
        cpu_overcommit=config.node.cpu_overcommit,
        memory_overcommit=config.node.memory_overcommit,
    )
    return as_member(config, node, offer)


def like_sibling(config: Config, node: str, sibling: str, offer: Offer) -> Offer:
    """So that no more nodes are started for a task that the first turned out not to take."""
    own, other = config.traits_of(node), config.traits_of(sibling)
    found = [feature for feature in offer.features if feature not in other.features]
    gres = {name: count for name, count in offer.gres.items() if name not in other.gres}
    return replace(
        offer, features=tuple(dict.fromkeys((*found, *own.features))), gres=gres | own.gres
    )
