"""A Slurm job writes the home folder and the site's shared paths, and has the host's network."""

import os

from msgspec.structs import replace

from dsec import api
from dsec.spec import Bind, JobSpec
from libdsec.transport.blocking import Connection


def widened(connection: Connection, spec: JobSpec, *, chose_network: bool) -> JobSpec:
    """A sealed job stays as it is, and so does what the job's own flags say of a path."""
    if spec.sealed:
        return spec
    shared = connection.call(api.SITE, api.Nothing()).shared_paths
    paths = dict.fromkeys(map(os.path.realpath, [os.path.expanduser("~"), *shared]))
    taken = {"/", spec.submit_dir, spec.workdir} | {bind.target for bind in spec.binds}
    binds = [
        Bind(source=path, target=path)
        for path in paths
        # A service's account may have no home, and a user no right to another team's folder.
        if path not in taken and os.path.isdir(path) and os.access(path, os.X_OK)
    ]
    network = spec.network if chose_network else "host"
    return replace(spec, binds=(*binds, *spec.binds), network=network)
