"""SeaweedFS, an S3 server that is fast enough for benchmarks."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness.packages import need_conda_program
from benchmarks.harness.ports import free_ports
from benchmarks.harness.s3 import Server, new_keys, wait_until_it_takes_writes

_PARTS = ("master", "volume", "filer", "s3")


@contextmanager
def seaweedfs(folder: Path, host: str = "127.0.0.1", pem: Path | None = None) -> Iterator[Server]:
    """With `pem`, which holds a certificate and its key, it speaks HTTPS."""
    weed = need_conda_program("weed", "seaweedfs")
    (data := folder / "data").mkdir(parents=True)
    keys, identities = folder / "credentials", folder / "identities.json"
    _write_identities(identities, *new_keys(keys))
    names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    argv = [
        *(weed, "server", "-s3", f"-ip={host}", f"-ip.bind={host}", f"-dir={data}"),
        *(f"-s3.{part}.file={pem}" for part in ("cert", "key") if pem),
        *("-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"),
        *("-volume.max=100", "-master.volumeSizeLimitMB=4096", f"-s3.config={identities}"),
        *(f"-{part}.localSocket={part}.sock" for part in ("filer", "s3")),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    # A new server pauses for 15 seconds before each volume but its first.
    env = {"HOME": str(folder), "TMPDIR": str(folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    with (
        (log := folder / "weed.log").open("wb") as output,
        subprocess.Popen(argv, cwd=folder, env=env, stdout=output, stderr=output) as process,
    ):
        endpoint = f"{'https' if pem else 'http'}://{host}:{ports['s3.port']}"
        server = Server(process.pid, endpoint, keys, data)
        try:
            wait_until_it_takes_writes(server, process, log)  # The first write makes the bucket.
            yield server
        finally:
            process.kill()
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def _write_identities(file: Path, key_id: str, secret: str) -> None:
    pair = {"accessKey": key_id, "secretKey": secret}
    identity = {"name": "dsec", "credentials": [pair], "actions": ["Admin"]}
    file.touch(0o600)
    file.write_text(json.dumps({"identities": [identity]}))
