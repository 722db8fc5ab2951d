"""Real mounts of layers, in a mount namespace that ends with the thread that made it."""

import ctypes
import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor

from tests.support.stores import whole_image

_CLONE_NEWNS = 0x20000


class Mounts:
    def __init__(self, store, folder):
        self._store = store
        self._names = (folder / f"m{number}" for number in itertools.count())
        self._layers = {}

    def new_folder(self):
        (path := next(self._names)).mkdir()
        return path

    def layer(self, digest):
        if digest not in self._layers:
            self._layers[digest] = target = self.new_folder()
            with open(f"{target}.erofs", "wb") as image:
                image.write(whole_image(self._store, digest))
            _run("fsck.erofs", "--extract", image.name)
            _run("mount", "-n", "-t", "erofs", "-o", "loop,ro", image.name, target)
        return self._layers[digest]

    def overlay(self, layers):
        """The root of the layers, bottom first, and its writable layer."""
        root, upper, work = (self.new_folder() for _ in range(3))
        lower = ":".join(str(self.layer(digest)) for digest in reversed(layers))
        options = f"lowerdir={lower},upperdir={upper},workdir={work}"
        options += ",volatile,redirect_dir=on,metacopy=off,index=off"
        _run("mount", "-n", "-t", "overlay", "-o", options, "overlay", root)
        return root, upper


def with_mounts(store, folder, body):
    """Returns `body(mounts)`."""

    def enter():
        assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
        _run("mount", "-n", "--make-rprivate", "/")
        return body(Mounts(store, folder))

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter).result()


def _run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
