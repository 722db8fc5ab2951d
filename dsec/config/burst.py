"""A `[burst.NAME]` section of `dsec.toml`: nodes that run only while they are needed."""

from typing import Annotated

from msgspec import Meta, Struct

from dsec.units import MIB

_Seconds = Annotated[float, Meta(gt=0)]


class Pool(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    # A host list: the names that its nodes take, and so the most that run.
    nodes: str = ""
    # What each offers.
    cpus: Annotated[int, Meta(ge=0, le=10**6)] = 0
    memory_bytes: Annotated[int, Meta(ge=0, le=2**50)] = 0
    # Either each is a Slurm job, with these flags; or a site's commands start and stop it.
    sbatch: tuple[str, ...] | None = None
    start: tuple[str, ...] = ()
    stop: tuple[str, ...] = ()
    # Whether they mount users' folders, as host jobs and binds need. By default only Slurm's do.
    shared_files: bool | None = None

    min_nodes: Annotated[int, Meta(ge=0)] = 0
    # The part of a partition that may be in use before it grows. With 1, only a queue grows it.
    grow_above: Annotated[float, Meta(ge=0.1, le=1)] = 0.8
    # How long a node is needed before it is started, and not needed before it is drained.
    grow_after_s: Annotated[float, Meta(ge=0)] = 30
    shrink_after_s: Annotated[float, Meta(ge=0)] = 300
    # For one command, and for a node to join. Time in Slurm's queue does not count.
    start_timeout_s: _Seconds = 600
    # Between two questions to Slurm, and the first pause after a failure.
    poll_s: _Seconds = 30
    # A node takes no task this long before its Slurm job's time limit, or after half of that.
    drain_before_s: Annotated[float, Meta(ge=0)] = 600
    # A node that has no controller for this long ends by itself.
    orphan_s: _Seconds = 3600

    # On the nodes: the folder with DSec's commands, by default the controller's, and a local
    # folder for their own files, by default $TMPDIR or /var/tmp.
    bin_folder: str = ""
    scratch_folder: str = ""
    # Where Slurm writes each job's output. The controller and the nodes all mount it.
    output_folder: str = "~/.local/state/dsec-burst"
    # More flags for dsecslurmd.
    flags: tuple[str, ...] = ()

    @property
    def is_slurm(self) -> bool:
        return self.sbatch is not None

    @property
    def has_users_files(self) -> bool:
        return self.is_slurm if self.shared_files is None else self.shared_files

    def mistake(self) -> str:
        if not (self.nodes and self.cpus and self.memory_bytes >= 4 * MIB):
            return 'needs nodes, cpus and memory_bytes, such as "cloud[1-8]", 16 and "64G"'
        if (self.start or self.stop) if self.is_slurm else not (self.start and self.stop):
            return "needs either sbatch, which may be [], or both start and stop"
        folders = self.bin_folder, self.scratch_folder, self.output_folder
        if "\0" in "".join((*(self.sbatch or ()), *self.start, *self.stop, *self.flags, *folders)):
            return "can't hold a NUL"
        return ""
