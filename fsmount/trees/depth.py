"""Keeps stacks shallow, by merging neighbouring layers with their deletions."""

from collections.abc import Sequence

from dsec.fsmount.trees.merge import merge
from dsec.fsmount.trees.stored import put_tree, read_tree
from dsec.store.layers import LayerStore

# OverlayFS looks a missing name up in every layer, and takes their paths in one page.
MAX_SNAPSHOT_LAYERS = 32
# The rest is room for a workspace, toolkits and snapshots, so that those never rewrite an image.
MAX_IMAGE_LAYERS = 20


def merge_stored(store: LayerStore, layers: Sequence[str]) -> str:
    """One layer that takes the place of these, whatever lies under them."""
    if len(layers) == 1:
        return layers[0]
    recipe = f"merge 1 {' '.join(layers)}"
    if (merged := store.recall(recipe)) is None:
        trees = [read_tree(store, layer) for layer in layers]
        merged = put_tree(store, merge(trees, over_unknown=True))
        store.remember(recipe, merged, sources=layers)
    return merged


def add_layer(store: LayerStore, layers: Sequence[str], layer: str) -> tuple[str, ...]:
    """The stack with `layer` on top, as it is, and at most `MAX_SNAPSHOT_LAYERS` in all.

    A layer is merged only with newer ones of at least half its size, so over a chain of n
    snapshots a byte is rewritten about log n times. Forks of one stack share the merge.
    """
    if len(layers) < MAX_SNAPSHOT_LAYERS:
        return (*layers, layer)
    sizes = [store.describe(each).size_bytes for each in layers]
    start = MAX_SNAPSHOT_LAYERS - 2
    while start and sizes[start - 1] <= 2 * sum(sizes[start:]):
        start -= 1
    return (*layers[:start], merge_stored(store, layers[start:]), layer)


def fold_image(store: LayerStore, layers: Sequence[str]) -> tuple[str, ...]:
    """At most `MAX_IMAGE_LAYERS`. The smallest neighbours are merged, so large ones stay shared."""
    groups = [[layer] for layer in layers]
    sizes = [store.describe(layer).size_bytes for layer in layers]
    while len(groups) > MAX_IMAGE_LAYERS:
        _, at = min((sizes[at] + sizes[at + 1], at) for at in range(len(groups) - 1))
        groups[at] += groups.pop(at + 1)
        sizes[at] += sizes.pop(at + 1)
    return tuple(merge_stored(store, group) for group in groups)
