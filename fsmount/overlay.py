"""Stacks read-only layers under a sandbox's writable one."""

import os
from typing import NamedTuple

from dsec.plan import Mount, Owner, Plan


class Subtree(NamedTuple):
    """The layers of one folder of a root, top first. Paths start at the sandbox's folder.

    One overlay can't span filesystems, so a root may be made of several subtrees.
    """

    # Empty for the root itself.
    folder: str
    layers: tuple[str, ...]
    # If not, its one layer is bound read-only, with all that is mounted below it.
    writable: bool = True
    # The mount's root has the metadata of its writable layer, which these give it.
    upper_steps: bytes = b""

    @property
    def upper(self) -> str:
        return f"upper.{self.folder}" if self.folder else "upper"


def writable_layers(sandbox_folder: str) -> dict[str, str]:
    """The path of each, by its subtree's folder, the root's first."""
    names = sorted(name for name in os.listdir(sandbox_folder) if name.startswith("upper"))
    return {name.partition(".")[2]: f"{sandbox_folder}/{name}" for name in names}


def mount_root(
    plan: Plan, subtrees: tuple[Subtree, ...], root: str, owner: Owner, privileged: bool
) -> None:
    """Steps that mount the subtrees below `root`, with their writable layers in this folder."""
    # With redirects a folder of a layer can be renamed; only root may have them.
    # `volatile` skips the sync at unmount, which nothing in a sandbox outlives anyway.
    options = "volatile," + (
        "redirect_dir=on,metacopy=off,index=off" if privileged else "userxattr"
    )
    for subtree in subtrees:
        target = f"{root}/{subtree.folder}"
        if not subtree.writable:
            plan.mount(subtree.layers[0], target, Mount.BIND | Mount.RECURSIVE)
            continue
        suffix = subtree.folder and f".{subtree.folder}"
        plan.make_folder(f"upper{suffix}", 0o755, owner)
        plan.extend(subtree.upper_steps)
        plan.make_folder(f"work{suffix}", 0o700)
        folders = f"lowerdir={':'.join(subtree.layers)},upperdir=upper{suffix},workdir=work{suffix}"
        plan.mount("overlay", target, Mount.NO_DEVICES, f"{folders},{options}")
