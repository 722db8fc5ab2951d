"""The shell script that is a node: it joins, serves until it is given back, and leaves nothing."""

import os
import sys
from shlex import join, quote

from dsec.config.burst import Pool
from dsec.host_credentials import HostCredentials
from dsec.units import KIB

_SCRIPT = """\
#!/bin/sh
PATH={bin_folder}:$PATH
unset DSEC_URL DSEC_TOKEN
DSEC_HOME=$(mktemp -d {scratch}/dsec-{name}.XXXXXX) || exit
export PATH DSEC_HOME
chmod 711 "$DSEC_HOME"
cd /
(umask 077 && cat >"$DSEC_HOME/node.json") <<'END'
{credentials}END
dsecslurmd --join "$DSEC_HOME/node.json" {flags} </dev/null 2>"$DSEC_HOME/stderr" &
node=$!
trap 'kill $node 2>/dev/null' TERM INT HUP
wait $node
trap '' TERM INT HUP
wait
dsec down --force >/dev/null
tail -n 200 "$DSEC_HOME"/logs/{name}.log 2>/dev/null
cat "$DSEC_HOME/stderr"
rm -rf "$DSEC_HOME"
"""


def node_script(pool: Pool, credentials: HostCredentials) -> bytes:
    flags = ["--cpus", str(pool.cpus), "--mem", f"{pool.memory_bytes // KIB}K"]
    flags += ["--give-up-after", f"{pool.orphan_s:g}"]
    if pool.is_slurm:  # It would find the GPUs of other users' jobs too.
        flags.append("--no-gpus")
    return _SCRIPT.format(
        name=quote(credentials.name),
        bin_folder=quote(pool.bin_folder or os.path.dirname(sys.executable)),
        scratch=quote(pool.scratch_folder) if pool.scratch_folder else '"${TMPDIR:-/var/tmp}"',
        credentials=credentials.encoded().decode(),
        flags=join([*flags, *pool.flags]),
    ).encode()
