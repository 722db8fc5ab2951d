"""`dsec.toml`: every setting, with its default. Each daemon reads it at start."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from dsec.config_values import checked_sections, explain_syntax
from dsec.errors import InvalidRequest
from dsec.units import GIB, KIB, MIB

Positive = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(gt=0)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt setting is an error, not a default that silently stays."""


class ControllerConfig(Section, frozen=True):
    # HOST:PORT for callers with a token. Empty serves the Unix socket alone.
    listen: str = ""
    # A node that is silent for this long is lost, and its tasks are requeued.
    node_timeout_s: Seconds = 30
    # How often the platform may lose one task before it ends in the platform's state.
    max_requeues: Annotated[int, Meta(ge=0)] = 5
    # Between the SIGTERM and the SIGKILL of a task that is cancelled or requeued.
    kill_wait_s: Annotated[float, Meta(ge=0)] = 5
    # How many images and folders one node builds at a time.
    builds_per_node: Positive = 2


class NodeConfig(Section, frozen=True):
    # HOST:PORT where callers that came by TCP reach sandboxes. Port 0 takes any that is free.
    listen: str = ""
    # Under root, ids 0 to 65535 of sealed sandboxes start here. No user may own that range.
    first_id: Annotated[int, Meta(ge=65536, le=2**31 - 2**17)] = 1_900_000_000
    # With less room than this under its folder, a node takes no task.
    min_free_disk_bytes: Annotated[int, Meta(ge=0)] = 64 * MIB
    # How many times its size a node lets interactive and oversubscribed tasks' limits add up to.
    cpu_overcommit: Annotated[float, Meta(ge=1, le=10**6)] = 64
    memory_overcommit: Annotated[float, Meta(ge=1, le=10**6)] = 8
    # How layers are shown: mounted from their files, mounted on loop devices, or unpacked.
    layers: Literal["auto", "file", "loop", "unpacked"] = "auto"
    # The most that the chunks, or the unpacked layers, on a node's disk may add up to.
    layer_cache_bytes: Positive = 256 * GIB
    # How long a read waits for the store, before its attempt ends as the platform's failure.
    store_timeout_s: Seconds = 120
    # How many layers stay mounted between starts. Each makes every start a little slower.
    mounted_layers: Positive = 64
    build_timeout_s: Seconds = 4 * 3600


class Defaults(Section, frozen=True):
    cpus: Annotated[float, Meta(ge=0.01)] = 1
    memory_bytes: Annotated[int, Meta(ge=4 * MIB)] = GIB
    time_limit_s: Annotated[int, Meta(ge=0)] = 0
    # An interactive task that gets no call for this long is stopped. Zero is never.
    idle_stop_s: Annotated[float, Meta(ge=0)] = 24 * 3600


class Limits(Section, frozen=True):
    array_tasks: Positive = 1_000_000
    queued_tasks: Positive = 2_000_000
    queued_jobs: Positive = 100_000
    script_bytes: Positive = 4 * MIB
    row_bytes: Positive = 16 * MIB
    # A whole submission, with all its rows.
    request_bytes: Positive = 256 * MIB
    result_bytes: Positive = MIB
    # Kept of each stream of a script or a command: its first half and its last half.
    output_bytes: Annotated[int, Meta(ge=KIB, le=64 * MIB)] = 8 * MIB
    # A host job's `-o` or `-e` file. A sealed job's stops at `output_bytes`.
    output_file_bytes: Positive = 16 * GIB
    collect_bytes: Positive = 256 * MIB
    collect_files: Positive = 10_000
    # Processes and threads in one sandbox.
    processes: Positive = 1024
    # One archive or folder that a client sends.
    upload_bytes: Positive = 64 * GIB
    toolkits: Positive = 32
    # Of an image, a workspace and toolkits together. OverlayFS takes 500.
    stack_layers: Annotated[int, Meta(gt=0, le=480)] = 256
    # The names that one task may give to snapshots of itself.
    own_snapshots: Positive = 1000
    # The changes in one snapshot, with the holes of sparse files, and how many files they are.
    snapshot_bytes: Annotated[int, Meta(gt=0, le=2**43)] = 16 * GIB
    snapshot_files: Positive = 1_000_000
    # All the layers of one image, workspace or toolkit, once they are decompressed.
    image_bytes: Positive = 128 * GIB
    # Files, folders and links in one layer.
    layer_files: Positive = 2_000_000


class RegistryConfig(Section, frozen=True):
    # For a registry's name, such as "docker.io", the URLs that are tried before it.
    mirrors: dict[str, tuple[str, ...]] = {}
    # HOST or HOST:PORT of registries that may speak plain HTTP. Those on loopback always may.
    insecure: tuple[str, ...] = ()
    # The only registries that are asked, or None for any.
    allowed: tuple[str, ...] | None = None


class StoreConfig(Section, frozen=True):
    # A folder, or s3://BUCKET/PREFIX. Here and below, a relative path starts at DSEC_HOME.
    location: str = "store"
    # For S3. Where these are empty, the AWS_ variables hold.
    endpoint: str = ""
    region: str = ""
    credentials_file: str = ""
    # Whether to ask the cloud for the role of the machine or the pod.
    instance_credentials: bool = False

    @property
    def is_s3(self) -> bool:
        return self.location.startswith("s3://")

    def __post_init__(self) -> None:
        if not re.fullmatch(r"s3://[\w.-]+(/[\w.=+-]+)*/?|(?!\w+:/)[^\0\n]+", self.location):
            raise ValueError("[store] location must be a folder, or s3://BUCKET/PREFIX")
        if not re.fullmatch(r"(https?://[\w.:\[\]-]+(/[\w./-]*)?)?", self.endpoint, re.ASCII):
            raise ValueError('[store] endpoint must be like "https://HOST:PORT", with no login')
        if not re.fullmatch(r"[\w-]*", self.region, re.ASCII):
            raise ValueError('[store] region must be like "us-east-1"')
        if not self.is_s3 and (self.endpoint or self.credentials_file or self.instance_credentials):
            raise ValueError("[store] has settings for S3, but its location is not s3://BUCKET")
        if self.credentials_file and self.instance_credentials:
            raise ValueError("[store] takes credentials_file or instance_credentials, not both")


class Config(Section, frozen=True):
    controller: ControllerConfig = ControllerConfig()
    node: NodeConfig = NodeConfig()
    defaults: Defaults = Defaults()
    limits: Limits = Limits()
    registry: RegistryConfig = RegistryConfig()
    store: StoreConfig = StoreConfig()


def load_config(path: Path) -> Config:
    """Read the file, if there is one. Sizes and times may be text, such as "4G" and "10m"."""
    try:
        raw = path.read_bytes()
        encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        text = raw.decode(encoding)
        return msgspec.convert(checked_sections(tomllib.loads(text), Config), Config)
    except FileNotFoundError:
        return Config()
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{path}: {explain_syntax(error, text)}") from None
    except (OSError, ValueError, msgspec.ValidationError, InvalidRequest) as error:
        raise InvalidRequest(f"{path}: {error}") from None
