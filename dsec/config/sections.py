"""Every setting, with its default."""

import re
from functools import lru_cache
from ipaddress import ip_network
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from dsec.config.burst import Pool
from dsec.errors import InvalidRequest
from dsec.units import GIB, KIB, MIB

Positive = Annotated[int, Meta(gt=0)]
Seconds = Annotated[float, Meta(gt=0)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """A misspelt setting is an error, not a default that silently stays."""


class ControllerConfig(Section, frozen=True):
    # HOST:PORT for callers with a token. Empty serves the Unix socket alone.
    listen: str = ""
    # Off loopback, the controller and its nodes always speak TLS.
    tls_on_loopback: bool = False
    # Where other hosts reach the controller and its standbys. By default, where it listens.
    urls: tuple[str, ...] = ()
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
    # Whether a sandbox with file rules also gets an AppArmor profile, where the host has that.
    apparmor: bool = True
    # Whether it has users' folders. If not, it gets no host job, bind or output file.
    host_files: bool = True


class Monitoring(Section, frozen=True):
    # A node is drained for as long as this command fails there.
    health_program: tuple[str, ...] = ()
    health_interval_s: Seconds = 60
    health_timeout_s: Seconds = 60
    # After so many in a row, a node tries whether it can start anything. Zero is never.
    failed_starts: Annotated[int, Meta(ge=0)] = 3
    # The SHA-256 of a token that reads every daemon's metrics, and nothing of the jobs.
    scrape_token_sha256: str = ""
    # Whether the controller logs the end of each attempt, and not just the platform's failures.
    log_tasks: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch("([0-9a-f]{64})?", self.scrape_token_sha256):
            raise ValueError("[monitoring] scrape_token_sha256 is the 64 digits of sha256sum")
        if "\0" in "".join(self.health_program):
            raise ValueError("[monitoring] health_program can't hold a NUL")


class NetworkConfig(Section, frozen=True):
    # Like the node's own and link-local addresses, these ranges open only to a rule within them.
    guarded: tuple[str, ...] = ()
    # How many connections one sandbox may have through the proxy.
    proxy_connections: Positive = 256

    def __post_init__(self) -> None:
        for text in self.guarded:
            try:
                ip_network(text)
            except ValueError as error:
                raise ValueError(f"[network] guarded: {error}") from None


class Service(Section, frozen=True):
    """What one name in a network rule stands for. `dsec.services` has the built-in ones."""

    # HOST[:PORT] or *.DOMAIN[:PORT]. Without a port, 80 and 443.
    hosts: tuple[str, ...] = ()
    # The URL of the site's own copy.
    mirror: str = ""
    # Where to connect, in place of looking those names up.
    address: str = ""
    # What sends tools to the mirror: {url} is its URL, {plain_host} its host if that has no TLS.
    env: dict[str, str] = {}


class Language(Section, frozen=True):
    """What FnCall does with code. `dsec.languages` has the built-in ones."""

    # The code's name, in the call's folder.
    file: str = ""
    # A command that makes the one file `main` from it, if it needs that.
    build: tuple[str, ...] = ()
    build_timeout_s: Seconds = 60
    run: tuple[str, ...] = ()
    # `run` is a Python and the file, so a call can be forked from one that is warm.
    warm: bool = False


class GpuConfig(Section, frozen=True):
    # How many sandboxes may share one.
    shares: Annotated[int, Meta(ge=1, le=100)] = 8
    # Patterns for the GPUs, for the devices that any of them needs, and for their descriptions.
    devices: tuple[str, ...] = ("/dev/nvidia[0-9]*",)
    helpers: tuple[str, ...] = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools")
    information: str = "/proc/driver/nvidia/gpus/*/information"
    # Patterns for names in the linker's cache, or for paths.
    libraries: tuple[str, ...] = (
        "libcuda.so*",
        "libcudadebugger.so*",
        "libnvidia-*",
        "libnvcuvid.so*",
    )
    programs: tuple[str, ...] = ("nvidia-smi",)


class VmConfig(Section, frozen=True):
    # "auto" is KVM where there is /dev/kvm, and else emulation. DSEC_VM_ACCEL overrides it.
    accel: Literal["auto", "kvm", "tcg"] = "auto"
    # Of microVMs. "auto" is Firecracker where it is installed and there is KVM.
    monitor: Literal["auto", "firecracker", "qemu"] = "auto"
    # Where the microVMs' kernel is kept, and the .deb to take it from. Empty asks apt for one.
    kernel_folder: str = "/var/cache/dsec/guest-kernel"
    kernel_package: str = ""
    # Guests map layers up to this size, at a cost of 1/64 of it. Larger ones come as disks.
    dax_layer_bytes: Annotated[int, Meta(ge=0)] = 4 * GIB
    # A guest gives back its free memory, and cached files unused for this long. Zero keeps both.
    reclaim_after_s: Annotated[float, Meta(ge=0, le=86400)] = 30
    # The most that booted templates and unpacked snapshots may take on a node's disk.
    template_cache_bytes: Annotated[int, Meta(ge=0)] = 16 * GIB
    boot_timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 240


class NodeTraits(Section, frozen=True):
    """What the nodes whose names match have, beside what they find for themselves."""

    features: tuple[str, ...] = ()
    # Counted, and no more: by NAME or NAME:TYPE.
    gres: dict[str, Annotated[int, Meta(gt=0, le=10**15)]] = {}
    # In place of `[gpus] devices`.
    gpus: tuple[str, ...] = ()


class Partition(Section, frozen=True):
    # A host list, such as "node[1-4]", or "ALL".
    nodes: str = "ALL"
    # Where none says so, the first is the default.
    default: bool = False
    # Zero is no limit.
    max_time_s: Annotated[int, Meta(ge=0, le=10 * 365 * 86400)] = 0

    @property
    def node_names(self) -> frozenset[str] | None:
        """None for all nodes."""
        return None if self.nodes.upper() == "ALL" else hosts_in(self.nodes)


class Qos(Section, frozen=True):
    priority: Annotated[int, Meta(ge=0, le=10**6)] = 0
    # Those whose tasks make room for this one's.
    preempts: tuple[str, ...] = ()
    # Between the SIGTERM and the SIGKILL of a batch task of this QoS that is preempted.
    grace_s: Annotated[float, Meta(ge=0, le=86400)] = 10


class Priority(Section, frozen=True):
    """What orders the jobs of one QoS."""

    # Points for each day of waiting.
    age_per_day: Annotated[int, Meta(ge=0, le=10**9)] = 200
    # Points for the user who is furthest below a fair share.
    fair_share_weight: Annotated[int, Meta(ge=0, le=10**9)] = 10_000
    # Past usage counts half after this long.
    half_life_s: Annotated[float, Meta(ge=1, le=10**9)] = 24 * 3600


class Retention(Section, frozen=True):
    """Counted from a job's end. Zero keeps for ever, or never collects."""

    history_s: Annotated[int, Meta(ge=0)] = 0
    output_s: Annotated[int, Meta(ge=0)] = 0
    gc_interval_s: Annotated[int, Meta(ge=0)] = 24 * 3600


class Defaults(Section, frozen=True):
    cpus: Annotated[float, Meta(ge=0.01)] = 1
    memory_bytes: Annotated[int, Meta(ge=4 * MIB)] = GIB
    time_limit_s: Annotated[int, Meta(ge=0)] = 0
    # What one sandbox may write to its own layer. Zero is no bound.
    disk_bytes: Annotated[int, Meta(ge=0)] = 32 * GIB
    qos: str = "normal"
    # An interactive task that gets no call for this long is stopped, or paused. Zero is never.
    idle_stop_s: Annotated[float, Meta(ge=0)] = 0
    idle_pause_s: Annotated[float, Meta(ge=0)] = 600
    # One that stays paused for this long is stopped.
    paused_stop_s: Annotated[float, Meta(ge=0)] = 24 * 3600


class Limits(Section, frozen=True):
    array_tasks: Positive = 1_000_000
    queued_tasks: Positive = 2_000_000
    queued_jobs: Positive = 100_000
    script_bytes: Positive = 4 * MIB
    row_bytes: Positive = 16 * MIB
    # A whole submission, with all its rows.
    request_bytes: Positive = 256 * MIB
    result_bytes: Annotated[int, Meta(gt=0, le=64 * MIB)] = MIB
    # Kept of each stream of a script or a command: its first half and its last half.
    output_bytes: Annotated[int, Meta(ge=KIB, le=64 * MIB)] = 8 * MIB
    # A host job's `-o` or `-e` file. A sealed job's stops at `output_bytes`.
    output_file_bytes: Positive = 16 * GIB
    collect_bytes: Positive = 256 * MIB
    collect_files: Positive = 10_000
    # Processes and threads in one sandbox.
    processes: Positive = 1024
    # FnCalls that wait for one pool on one node.
    queued_calls: Positive = 1024
    # One archive or folder that a client sends.
    upload_bytes: Positive = 64 * GIB
    toolkits: Positive = 32
    # Of an image, a workspace and toolkits together. OverlayFS takes 500.
    stack_layers: Annotated[int, Meta(gt=0, le=480)] = 256
    # Of one user.
    schedules: Positive = 100
    projects: Positive = 10_000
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


class DatabaseConfig(Section, frozen=True):
    # postgresql://USER@HOST:PORT/NAME, as libpq reads it. Empty is SQLite, in DSEC_HOME.
    url: str = ""
    # Where this is empty, libpq looks in ~/.pgpass. A relative path starts at DSEC_HOME.
    password_file: str = ""
    # A controller that PostgreSQL does not hear from for this long loses its place to a standby.
    takeover_s: Annotated[float, Meta(ge=1, le=3600)] = 6

    @property
    def location(self) -> str:
        return self.url.partition("?")[0]

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(postgres(ql)?://[!-~]*)?", self.url):
            raise ValueError('[database] url must be like "postgresql://USER@HOST:PORT/NAME"')
        # Other users can read this file.
        if re.search(r"^\w+://[^/@]*:[^@]*@|[?&](ssl)?password=", self.url):
            raise ValueError("[database] url may hold no password; name a password_file")


class DashboardConfig(Section, frozen=True):
    # HOST:PORT. Empty takes a port on loopback, once `dsec dashboard` is first run.
    listen: str = ""
    # Where browsers find it, if that is elsewhere, as behind a proxy.
    url: str = ""
    # In PEM, for TLS. A relative path starts at DSEC_HOME.
    certificate_file: str = ""
    key_file: str = ""

    def __post_init__(self) -> None:
        found = re.fullmatch(r"([\w.:\[\]-]+):[0-9]{1,5}|", self.listen)
        if not found:
            raise ValueError('[dashboard] listen must be like "127.0.0.1:8080"')
        is_local = not self.listen or re.fullmatch(r"127(\.\d+){3}|localhost|\[::1\]", found[1])
        if not (is_local or self.certificate_file):
            raise ValueError("[dashboard] listen is off loopback, so it needs a certificate_file")
        if not re.fullmatch(r"(https?://[\w.:\[\]-]+(/[\w./~-]*)?)?", self.url, re.ASCII):
            raise ValueError('[dashboard] url must be like "https://HOST/PATH"')


class SlurmConfig(Section, frozen=True):
    # Folders that the jobs of `sbatch` and `srun` may write, as far as their users may.
    shared_paths: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"/[^\0]+", path) for path in self.shared_paths):
            raise ValueError('[slurm] shared_paths must be absolute, like "/scratch"')


class Config(Section, frozen=True):
    controller: ControllerConfig = ControllerConfig()
    database: DatabaseConfig = DatabaseConfig()
    node: NodeConfig = NodeConfig()
    dashboard: DashboardConfig = DashboardConfig()
    defaults: Defaults = Defaults()
    gpus: GpuConfig = GpuConfig()
    vm: VmConfig = VmConfig()
    limits: Limits = Limits()
    monitoring: Monitoring = Monitoring()
    network: NetworkConfig = NetworkConfig()
    registry: RegistryConfig = RegistryConfig()
    store: StoreConfig = StoreConfig()
    priority: Priority = Priority()
    retention: Retention = Retention()
    slurm: SlurmConfig = SlurmConfig()
    services: dict[str, Service] = {}
    languages: dict[str, Language] = {}
    burst: dict[str, Pool] = {}
    # By a host list each.
    nodes: dict[str, NodeTraits] = {}
    partitions: dict[str, Partition] = field(
        default_factory=lambda: {"main": Partition(default=True)}
    )
    qos: dict[str, Qos] = field(
        default_factory=lambda: {
            "high": Qos(priority=100, preempts=("low",)),
            "normal": Qos(priority=50),
            "low": Qos(priority=0),
        }
    )

    @property
    def default_partition(self) -> str:
        return max(self.partitions, key=lambda name: self.partitions[name].default)

    def nodes_of_pool(self, name: str) -> list[str]:
        return sorted(hosts_in(self.burst[name].nodes), key=lambda node: (len(node), node))

    def pool_of(self, node: str) -> str | None:
        return next(
            (name for name, pool in self.burst.items() if node in hosts_in(pool.nodes)), None
        )

    def traits_of(self, node: str) -> NodeTraits:
        """From all the sections that name it. Of two counts, the later stands."""
        found = [traits for hosts, traits in self.nodes.items() if node in hosts_in(hosts)]
        return NodeTraits(
            features=tuple(dict.fromkeys(name for traits in found for name in traits.features)),
            gres={name: count for traits in found for name, count in traits.gres.items()},
            gpus=tuple(pattern for traits in found for pattern in traits.gpus),
        )


@lru_cache(maxsize=1024)
def hosts_in(text: str) -> frozenset[str]:
    import hostlist  # Few clusters name nodes, and every command that starts one loads this file.

    try:
        names = frozenset(hostlist.expand_hostlist(re.sub(r"\s*,\s*", ",", text.strip())))
    except hostlist.BadHostlist:
        names = frozenset()
    if not (names and all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in names)):
        raise InvalidRequest(f'{text!r} is not a host list, such as "node[1-4]" or "node1,node3"')
    return names
