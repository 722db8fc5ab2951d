"""A real S3 server on loopback, for benchmarks and tests."""

import json
import os
import secrets
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.harness.packages import need_conda_program
from benchmarks.harness.timing import wait_until
from dsec.config import StoreConfig
from dsec.errors import DSecError
from dsec.home import Home
from dsec.store.opening import open_store

BUCKET = "dsec"
_PARTS = ("master", "volume", "filer", "s3")


@dataclass(frozen=True)
class Server:
    pid: int
    endpoint: str
    credentials_file: Path
    # Where it keeps the objects.
    data: Path

    def settings(self, location: str) -> dict[str, str]:
        keys = str(self.credentials_file)
        return {"location": location, "endpoint": self.endpoint, "credentials_file": keys}

    def config(self, location: str, **changes: str) -> str:
        """For dsec.toml."""
        settings = self.settings(location) | changes
        return "[store]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items())


@contextmanager
def seaweedfs(folder: Path, host: str = "127.0.0.1", pem: Path | None = None) -> Iterator[Server]:
    """It has one bucket, and takes only the keys in `credentials_file`.

    With `pem`, which holds a certificate and its key, it speaks HTTPS.
    """
    weed = need_conda_program("weed", "seaweedfs")
    (data := folder / "data").mkdir(parents=True)
    keys, identities = _write_keys(folder)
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
        settings = server.settings(f"s3://{BUCKET}/ready")
        probe = open_store(Home(folder), StoreConfig(**settings))  # type: ignore[arg-type]

        def takes_writes() -> bool:
            if process.poll() is not None:
                raise click.ClickException(f"SeaweedFS ended: {log.read_text()[-2000:]}")
            with suppress(DSecError):
                probe.mark()  # It makes the bucket too.
                probe.publish("ready", b"yes")
                return True
            return False

        try:
            wait_until(takes_writes, "SeaweedFS", interval_s=0.05)
            yield server
        finally:
            process.kill()
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]


def _write_keys(folder: Path) -> tuple[Path, Path]:
    """For its clients, and for the server."""
    key_id, secret = secrets.token_hex(10), secrets.token_hex(20)
    pair = {"accessKey": key_id, "secretKey": secret}
    identity = {"name": "dsec", "credentials": [pair], "actions": ["Admin"]}
    profile = os.environ.get("AWS_PROFILE") or "default"
    files = {
        "credentials": f"[{profile}]\naws_access_key_id={key_id}\naws_secret_access_key={secret}\n",
        "identities.json": json.dumps({"identities": [identity]}),
    }
    for name, text in files.items():
        (folder / name).touch(0o600)
        (folder / name).write_text(text)
    return folder / "credentials", folder / "identities.json"
