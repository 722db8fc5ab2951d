"""The image `host`: the node's system folders, with only what every user of the node can read.

Root inside must own those folders, to write in them, and yet not read the host's secrets. So they
are first mounted as a read-only overlay by an id that owns nothing. OverlayFS opens its layers
with the rights of whoever mounted it, and so the kernel refuses every private file, whenever it
was made. Each sandbox's own overlay lies over that view.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from dsec.fsmount.overlay import Subtree
from dsec.fsmount.skeleton import make_skeleton, real_system_folders
from dsec.plan import NO_SLOT, Mount, Owner, Plan, RunPlan

_TREE, _USERNS = 0, 1


@dataclass(frozen=True, kw_only=True)
class HostAccess:
    """How this node can show the host's files to a sandbox."""

    privileged: bool
    # The ids of root inside, as the launcher sees them.
    owner: Owner
    # An id that owns nothing. None shows the folders with the rights of the sandbox's own ids.
    reader: int | None
    # Shifts the host's ids to the sandbox's, so that root inside owns what root outside does.
    id_map: str | None


@dataclass(eq=False)
class View:
    """The host as it was at one time. An overlay remembers names, so views are made anew."""

    name: str
    made_at: float
    subtrees: tuple[Subtree, ...] = ()
    users: int = 0


class HostImage:
    def __init__(self, access: HostAccess, folder: Path, from_sandbox: str, run: RunPlan) -> None:
        """Views are mounted in `folder`, which a sandbox's folder reaches as `from_sandbox`."""
        self._access = access
        self._folder = folder
        self._from_sandbox = from_sandbox
        self._run = run
        self._views: list[View] = []
        self._count = 0
        self._making = asyncio.Lock()

    @asynccontextmanager
    async def view(self, no_older_than: float) -> AsyncIterator[View]:
        """It stays mounted inside the block. A sandbox that has started has its own hold on it."""
        if not self._views or self._views[-1].made_at < no_older_than:
            async with self._making:
                if not self._views or self._views[-1].made_at < no_older_than:
                    await self._renew()
        view = self._views[-1]
        view.users += 1
        try:
            yield view
        finally:
            view.users -= 1

    async def _renew(self) -> None:
        self._count += 1
        view = View(f"host{self._count}", time.monotonic())
        # The newest can still gain users while the plan runs.
        unused = [old for old in self._views[:-1] if not old.users]
        plan = Plan()
        plan.chdir(str(self._folder))
        for old in unused:
            plan.unmount(old.name)
            plan.remove_tree(old.name)
        await asyncio.to_thread(self._plan_view, plan, view)
        await self._run(plan)
        self._views = [*(old for old in self._views if old not in unused), view]

    def _plan_view(self, plan: Plan, view: View) -> None:
        access = self._access
        plan.make_folder(view.name)
        plan.mount("tmpfs", view.name, Mount.NO_DEVICES, "mode=755")
        plan.chdir(view.name)
        make_skeleton(plan, "top", access.owner, mirror=access.id_map is None)
        plan.make_folder("empty")
        if access.id_map:
            plan.new_userns(_USERNS, "/proc", access.id_map, access.id_map)

        base = f"{self._from_sandbox}/{view.name}"
        mount_points = _mount_points()
        folders = real_system_folders()
        # Redirects gather the folders of one filesystem in a single layer. Only root may use them.
        gathered = [f for f in folders if access.id_map and f"/{f}" not in mount_points]
        subtrees = [Subtree("", (f"{base}/top", *self._gather(plan, gathered, base)))]
        for folder in folders:
            if folder in gathered:
                continue
            plan.make_folder(folder)
            has_mounts = any(point.startswith(f"/{folder}/") for point in mount_points)
            if has_mounts and not access.privileged:
                # Without root the kernel won't show what those mounts cover, as an overlay would.
                plan.clone_tree(_TREE, f"/{folder}", Mount.READ_ONLY | Mount.RECURSIVE)
                plan.attach(_TREE, folder)
                subtrees.append(Subtree(folder, (f"{base}/{folder}",), writable=False))
            else:
                self._mount_public(plan, f"/{folder}", "empty", folder)
                subtrees.append(Subtree(folder, (f"{base}/top/{folder}", f"{base}/{folder}")))
        view.subtrees = tuple(subtrees)

    def _gather(self, plan: Plan, folders: list[str], base: str) -> list[str]:
        if not folders:
            return []
        for name in ("root", "index", "index/system"):
            plan.make_folder(name)
        plan.set_xattr("index/system", "trusted.overlay.opaque", "y")
        for folder in folders:
            plan.make_folder(f"index/system/{folder}")
            plan.set_xattr(f"index/system/{folder}", "trusted.overlay.redirect", f"/{folder}")
        self._mount_public(plan, "/", "index", "root")
        return [f"{base}/root/system"]

    def _mount_public(self, plan: Plan, source: str, cover: str, target: str) -> None:
        """Mount the world-readable part of `source`, below the layer `cover`."""
        access = self._access
        plan.clone_tree(_TREE, source, Mount.READ_ONLY, _USERNS if access.id_map else NO_SLOT)
        plan.attach(_TREE, target)
        if access.reader is not None:
            marks = "redirect_dir=follow" if access.privileged else "userxattr"
            plan.act_as(access.reader, access.reader, [])
            plan.mount("overlay", target, Mount.READ_ONLY, f"lowerdir={cover}:{target},{marks}")
            plan.act_as(0, 0)


def _mount_points() -> set[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return {os.fsdecode(line.split(b" ")[4]) for line in lines}
