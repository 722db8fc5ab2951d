"""The JSON documents of an image, as far as they are read. OCI's and Docker's have one shape."""

import platform
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from dsec.errors import InvalidRequest
from dsec.spec import Text
from dsec.stacks import Digest
from dsec.units import MIB

OCI_INDEX = "application/vnd.oci.image.index.v1+json"
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
MANIFEST_TYPES = (
    OCI_INDEX,
    OCI_MANIFEST,
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
# Registries take no larger manifest, and a config is smaller still.
MAX_DOCUMENT_BYTES = 4 * MIB
MAX_NESTED_INDEXES = 4

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# Every processor of an architecture runs these.
_BASE_VARIANTS = ("", "v1", "v8")

_Document = TypeVar("_Document")


class Platform(Struct, frozen=True):
    os: str = ""
    architecture: str = ""
    variant: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))

    @property
    def runs_here(self) -> bool:
        architecture = _ARCHITECTURES.get(self.architecture, self.architecture)
        return self.os in ("", "linux") and architecture in ("", own_platform().architecture)


class Blob(Struct, frozen=True, rename="camel", omit_defaults=True):
    """What the specification calls a descriptor."""

    digest: Digest
    size: Annotated[int, Meta(ge=0)]
    media_type: str = ""
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Manifest(Struct, frozen=True, rename="camel", omit_defaults=True):
    """One image, which has a `config`, or an index of `manifests`."""

    schema_version: int = 0
    media_type: str = ""
    manifests: tuple[Blob, ...] | None = None
    config: Blob | None = None
    layers: tuple[Blob, ...] | None = None


class Defaults(Struct, frozen=True, rename="pascal", omit_defaults=True):
    env: tuple[Text, ...] | None = None
    working_dir: Text | None = None
    user: Text | None = None


class RootFiles(Struct, frozen=True):
    diff_ids: tuple[Digest, ...] | None = None
    type: str = "layers"


class ImageConfig(Platform, frozen=True, kw_only=True):
    rootfs: RootFiles
    defaults: Defaults | None = field(default=None, name="config")


def own_platform() -> Platform:
    machine = platform.machine()
    return Platform("linux", _ARCHITECTURES.get(machine, machine))


def parse_document(data: bytes, kind: type[_Document], what: str) -> _Document:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"{what} is not that of a container image: {error}") from None


def parse_manifest(data: bytes) -> Manifest:
    manifest = parse_document(data, Manifest, "the manifest")
    if manifest.schema_version == 1:
        raise InvalidRequest("the image has Docker's retired schema 1; push it again")
    if manifest.config is None and not manifest.manifests:
        raise InvalidRequest("the manifest lists no image")
    return manifest


def for_this_platform(manifests: tuple[Blob, ...]) -> Blob:
    fitting = [blob for blob in manifests if blob.platform is None or blob.platform.runs_here]
    if not fitting:
        offered = {str(blob.platform) for blob in manifests} - {"unknown/unknown"}
        raise InvalidRequest(
            f"the image is for {', '.join(sorted(offered))[:300]}, not for {own_platform()}"
        )
    return min(fitting, key=lambda b: not b.platform or b.platform.variant not in _BASE_VARIANTS)
