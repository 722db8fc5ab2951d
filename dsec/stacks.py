"""Stacks: what users ask for by name, what that is pinned to, and where layers come from."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from dsec.spec import HOST_IMAGE, AbsolutePath, Name, Record, Stack

Digest = Annotated[str, Meta(pattern=r"^sha256:[0-9a-f]{64}$")]
# In the place of a workspace's or a toolkit's name: this, and the digest of an uploaded tar.
FOLDER_PREFIX = "folder@"
# In the place of an image's name: this, and the id of a snapshot that has no name.
SNAPSHOT_PREFIX = "snapshot@"
WORKSPACE_FOLDER = "/workspace"

Kind = Literal["image", "workspace", "toolkit"]


class StackNames(Record, frozen=True, kw_only=True):
    """A stack as it is asked for. An image that no name matches is a registry's reference."""

    image: Name = HOST_IMAGE
    workspace: Name | None = None
    toolkits: tuple[Name, ...] = ()


class Credentials(Record, frozen=True, kw_only=True):
    """For one registry, from the caller's Docker configuration. Kept only while an import runs."""

    username: str = ""
    password: str = ""
    identity_token: str = ""

    def __repr__(self) -> str:
        return "Credentials(...)"


class Source(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    """What a node builds a `Stack` from. Equal sources give equal stacks, so each is built once."""


class FromRegistry(Source, frozen=True, kw_only=True):
    registry: str
    repository: str
    # Of one platform's manifest, to which the tag was resolved at submission.
    manifest: Digest


class FromArchive(Source, frozen=True, kw_only=True):
    """An uploaded tar, compressed or not: an OCI layout, a `docker save` archive, or a root."""

    upload: Digest
    # Which image, where the archive has several.
    tag: str = ""


class FromFolder(Source, frozen=True, kw_only=True):
    """An uploaded tar of a folder, which becomes one layer with its files at `at`."""

    upload: Digest
    at: AbsolutePath = "/"


AnySource = FromRegistry | FromArchive | FromFolder


class Packing(Record, frozen=True, kw_only=True):
    """How a sandbox's writable layer becomes a snapshot."""

    # An image is the sandbox's stack and its changes. The other kinds are the changes alone.
    kind: Kind = "image"
    # Globs, as for --collect. One without a slash matches at any depth.
    exclude: tuple[Name, ...] = ()
    # Keep shell histories, credentials and temporary files too, as a fork does.
    keep_all: bool = False


class Dropped(Record, frozen=True, kw_only=True):
    """What packing left out: how many files, and the first paths, each with its reason."""

    count: int = 0
    paths: dict[str, str] = {}


class Packed(Record, frozen=True, kw_only=True):
    """A snapshot whose layers are in the store.

    The last layer holds just this snapshot's changes, however those below it were merged. An
    image keeps the `on_host`, `env`, `workdir` and `user` of the sandbox's stack. The other
    kinds have that one layer, and the stack's `workdir`.
    """

    stack: Stack
    dropped: Dropped = Dropped()


class Diff(Source, frozen=True, kw_only=True):
    """Makes a file: a JSON list of `Change`, in order of path."""

    before: tuple[Digest, ...]
    after: tuple[Digest, ...]
    # The host image lies below both. Without this, what was deleted from it is not listed.
    on_host: bool = False


class Change(Struct, frozen=True, kw_only=True):
    change: Literal["added", "changed", "deleted"]
    # Absolute. Bytes that are not UTF-8 are written with backslashes.
    path: str


class Export(Source, frozen=True, kw_only=True):
    """Makes a file: a tar of an OCI layout, with the stack as its one image, named `tag`."""

    stack: Stack
    tag: str


# What a build does: it makes a stack from a source, or a file from stacks.
Work = AnySource | Diff | Export
