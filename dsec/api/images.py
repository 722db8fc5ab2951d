"""Uploads, builds, names and snapshots."""

from datetime import datetime
from typing import Literal

from dsec.api.base import Id, Nothing, Report, Route, Wait
from dsec.api.jobs import TaskRef
from dsec.spec import (
    InteractiveSpec,
    Name,
    Record,
)
from dsec.stacks import Credentials, Digest, Dropped, FromArchive, FromFolder, Kind, Packing

# How long an upload that is not used yet, a snapshot with no name, or a build's file is kept.
UNNAMED_KEPT_S = 3600


class InProject(Record, frozen=True, kw_only=True):
    # None is the caller's default.
    project: Name | None = None


class UploadRef(InProject, frozen=True, kw_only=True):
    digest: Digest


class UploadQuery(UploadRef, frozen=True, kw_only=True):
    # Unless it is present, it is refused if so much would pass a storage quota.
    size_bytes: Id = 0


class UploadInfo(Report, frozen=True, kw_only=True):
    # The caller has sent it, and it is kept for `UNNAMED_KEPT_S` or until it is used.
    present: bool
    limit_bytes: int


class Import(InProject, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Builds a stack, and then gives it the name, whether or not the caller still waits."""

    # NAME or NAME:TAG. One that exists is moved.
    name: Name
    # Text is a registry's reference, without docker://. The registry is always asked for its tag.
    source: Name | FromArchive | FromFolder
    # As in `Submission`.
    credentials: dict[Name, Credentials] = {}


class BuildRef(Record, frozen=True, kw_only=True):
    build_id: Id


class BuildQuery(BuildRef, frozen=True, kw_only=True):
    """Answered once the build has ended, or after `wait_s`. A progress bar waits briefly."""

    wait_s: Wait = 0


class BuildInfo(Report, frozen=True, kw_only=True):
    build_id: int
    # After "done", the import's name is there, or `BUILT_FILE` has the file.
    state: Literal["waiting", "running", "done", "failed"]
    done_bytes: int = 0
    # Zero while it is unknown.
    total_bytes: int = 0
    # Why it failed.
    error: str = ""
    # What an import could not keep as it was, one thing to a line.
    warning: str = ""


class ImageQuery(InProject, frozen=True, kw_only=True):
    """The project's names and the public ones, in order of name."""

    # Only snapshots, or none of them. None is both.
    snapshots: bool | None = None
    cursor: str = ""


class ImageInfo(Report, frozen=True, kw_only=True):
    """A name, and the image, workspace or toolkit that it stands for."""

    # Without its tag, where that is `latest`.
    name: str
    # A packed folder is a toolkit if it lies at /, else a workspace. It works as either.
    kind: Kind
    project: str
    # Who gave the name.
    user: str
    # An admin imported it in `default`, so every project can use it.
    public: bool
    # The project from which it was shared, or None.
    shared_from: str | None
    # The id of the task that this is a snapshot of, or None.
    task: str | None
    # A registry's reference, "archive", "folder" or "snapshot".
    source: str
    # Equal for equal stacks.
    digest: str
    layer_count: int
    # Of its layers, as a node holds them.
    size_bytes: int
    created_at: datetime


class ImagePage(Report, frozen=True, kw_only=True):
    images: list[ImageInfo]
    # Pass it back for the next page. Empty on the last one.
    cursor: str


class ImageRef(InProject, frozen=True, kw_only=True):
    # A name, or a snapshot's reference.
    name: Name


class LayerInfo(Report, frozen=True, kw_only=True):
    digest: str
    size_bytes: int


class ImageDetail(ImageInfo, frozen=True, kw_only=True):
    # From the bottom up.
    layers: list[LayerInfo]
    # In the store: compressed, and equal content once.
    stored_bytes: int
    # The part of that which the other names that the caller can use have too.
    shared_bytes: int
    # How many of its chunks the store lacks. One that is there is not read, so it may be damaged.
    missing_chunks: int
    on_host: bool
    env: dict[str, str]
    workdir: str
    # The image's USER. `user` is who gave the name.
    run_as: str
    dropped: Dropped


class Removal(InProject, frozen=True, kw_only=True):
    """Removes the project's names: all of them or, if one is unknown, none. Jobs keep theirs."""

    names: tuple[Name, ...]
    # Refuse a name that is not a snapshot's.
    only_snapshots: bool = False


class Sharing(ImageRef, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Gives the project `to` a name for what this one stands for now. One that exists is moved."""

    to: Name
    # By default the same.
    new_name: Name = ""


class Freed(Report, frozen=True, kw_only=True):
    layers: int
    uploads: int
    freed_bytes: int


class SnapshotRequest(TaskRef, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Packs a running, sealed task, into its project. The reply takes as long as that does."""

    # NAME or NAME:TAG. One that exists is moved. With none, it is kept for `UNNAMED_KEPT_S`.
    name: Name = ""
    packing: Packing = Packing()


class SnapshotInfo(Report, frozen=True, kw_only=True):
    # Works as an image, or as its `kind`. Where no name was given, it is a reference.
    name: str
    project: str
    kind: Kind
    # Of the layer with the changes.
    size_bytes: int
    dropped: Dropped
    # Where no name was given: the task's own settings on this snapshot. To fork, create it.
    spec: InteractiveSpec | None = None


class Comparison(ImageRef, frozen=True, kw_only=True):
    """Starts a build whose file is a JSON list of `stacks.Change`."""

    # The name to compare with. With none, the changes are those of the last layer.
    base: Name = ""


UPLOADED = Route("GET", "/v1/uploads/{digest}", UploadQuery, UploadInfo)
# The body is a tar, compressed or not, whose SHA-256 is the digest. Ask `UPLOADED` first.
UPLOAD = Route("PUT", "/v1/uploads/{digest}", UploadRef, Nothing)
IMPORT = Route("POST", "/v1/images", Import, BuildInfo)
IMAGES = Route("GET", "/v1/images", ImageQuery, ImagePage)
IMAGE = Route("GET", "/v1/images/show", ImageRef, ImageDetail)
REMOVE = Route("POST", "/v1/images/remove", Removal, Nothing)
SHARE = Route("POST", "/v1/images/share", Sharing, Nothing)
DIFF = Route("POST", "/v1/images/diff", Comparison, BuildInfo)
# Its file is a tar of an OCI layout. A stack on the host image is refused.
EXPORT = Route("POST", "/v1/images/export", ImageRef, BuildInfo)
# For admins. The reply takes as long as the sweep does, so set no deadline.
GC = Route("POST", "/v1/images/gc", Nothing, Freed)
BUILD = Route("GET", "/v1/builds/{build_id}", BuildQuery, BuildInfo)
BUILT_FILE = Route("GET", "/v1/builds/{build_id}/file", BuildRef, bytes)
SNAPSHOT = Route("POST", "/v1/snapshots", SnapshotRequest, SnapshotInfo)
