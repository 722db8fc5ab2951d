"""Skips a test on a node that lacks a feature of the kernel, by the feature's name."""

import pytest

from dsec import api

_WORDS = {
    "a memory cgroup": "No memory cgroup",
    "a CPU cgroup": "No CPU cgroup",
    "idmapped mounts": "No idmapped mounts",
    "EROFS mounts": "No EROFS mounts",
    "subordinate ids": "No range in /etc/subuid",
    "Landlock for Unix sockets": "No Landlock",
}


_FEATURES = {"AppArmor": "apparmor", "project quotas": "disk-quotas"}


def has(cluster, feature):
    if feature in _FEATURES:
        return _FEATURES[feature] in cluster.call(api.NODES, api.Nothing())[0].features
    lacks = [text for node in cluster.call(api.NODES, api.Nothing()) for text in node.lacks]
    return not any(text.startswith(_WORDS[feature]) for text in lacks)


def require(cluster, feature):
    if not has(cluster, feature):
        pytest.skip(f"this node has no {feature.removeprefix('a ')}")
