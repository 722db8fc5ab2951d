"""The flags of sbatch, old and new, and what a script gets for those that dsub lacks.

As for getopt, a name ends in `=` if it takes a value, and in `?` if that is optional.
"""

from dsec.errors import InvalidRequest

# dsub has these too. Only sbatch's names may be abbreviated, so that a new flag of DSec's own
# never makes a working script ambiguous.
SHARED = """
    account= array= begin= chdir= comment= constraint= cpus-per-task= dependency= error= exclude=
    export= gres= hold input= job-name= mem= mem-per-cpu= network= nice? no-requeue nodelist= nodes=
    ntasks= open-mode= output= oversubscribe parsable partition= qos= requeue signal= test-only
    time= wait wrap= gpus= gpus-per-node= gpus-per-task=
"""

# Mail, billing and placement hints: the script computes the same without them.
HARMLESS = """
    acctg-freq= cluster= cluster-constraint= clusters= consolidate-segments contiguous
    core-spec= cpu-freq= delay-boot= distribution= extra= get-user-env? gpu-bind= gpu-freq=
    gres-flags= hint= ignore-pbs kill-on-invalid-dep= mail-type= mail-user= mcs-label= mem-bind=
    no-kill? ntasks-per-core= ntasks-per-socket= oom-kill-step? overcommit
    power= prefer= priority= profile= propagate? quiet reservation= segment= spread-job
    spread-segments stepmgr switches= thread-spec= threads-per-core= time-min= tmp= tres-bind=
    use-min-nodes verbose wait-all-nodes= wckey=
"""

# Without one of these a script would run at another time, as another user, or with other means.
REFUSED = """
    batch= bb= bbf= container= container-id= context= cores-per-socket=
    cpus-per-gpu= deadline= exclusive? export-file= external extra-node-info= gid=
    gpus-per-socket= help licenses= mem-per-gpu= mem-update=
    mincpus= nodefile= ntasks-per-gpu= ntasks-per-node= ntasks-per-tres= reboot resources=
    resv-ports? runtime= sockets-per-node= tasks-per-node= tres-per-task= uid= usage version
"""

# With these values a refused flag asks for what every task gets anyway.
NEUTRAL_VALUES = {
    "cores-per-socket": "1",
    "mincpus": "1",
    "ntasks-per-node": "1",
    "sockets-per-node": "1",
    "tasks-per-node": "1",
}

# `-i` is left out: it names sbatch's standard input, and dsub's `--input` is another thing.
LETTERS = {
    "B": "extra-node-info",
    "F": "nodefile",
    "h": "help",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "O": "overcommit",
    "Q": "quiet",
    "S": "core-spec",
    "V": "version",
    "v": "verbose",
}


def arities(table: str) -> dict[str, str]:
    """Each name in one of the tables above, with its `=`, `?` or nothing."""
    return {word.rstrip("=?"): word[len(word.rstrip("=?")) :] for word in table.split()}


def is_ignored(name: str, value: str | None) -> bool:
    """For a flag that dsub lacks: true if it is harmless, false if it is met anyway, or raises."""
    if name in arities(HARMLESS):
        return True
    if value is not None and NEUTRAL_VALUES.get(name) == value.lower():
        return False
    flag = f"--{name}" if value is None else f"--{name}={value}"
    raise InvalidRequest(
        f"{flag} is not supported by DSec, and the job would run differently without it"
    )
