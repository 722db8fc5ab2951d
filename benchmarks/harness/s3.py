"""What benchmarks and tests know of an S3 server, whichever program it is."""

import json
import os
import secrets
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.harness.timing import wait_until
from dsec.config import StoreConfig
from dsec.errors import DSecError
from dsec.home import Home
from dsec.store.opening import open_store

BUCKET = "dsec"


@dataclass(frozen=True)
class Server:
    """It has one bucket, and takes only the keys in `credentials_file`."""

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


def new_keys(credentials_file: Path) -> tuple[str, str]:
    """The id and the secret, which it also writes there for clients."""
    # Swift takes an id for an account and a user.
    key_id, secret = f"dsec:{secrets.token_hex(10)}", secrets.token_hex(20)
    profile = os.environ.get("AWS_PROFILE") or "default"
    credentials_file.touch(0o600)
    credentials_file.write_text(
        f"[{profile}]\naws_access_key_id={key_id}\naws_secret_access_key={secret}\n"
    )
    return key_id, secret


def wait_until_it_takes_writes(server: Server, process: subprocess.Popen[bytes], log: Path) -> None:
    settings = server.settings(f"s3://{BUCKET}/ready")
    probe = open_store(Home(log.parent), StoreConfig(**settings))  # type: ignore[arg-type]

    def takes_writes() -> bool:
        if process.poll() is not None:
            raise click.ClickException(f"the S3 server ended: {log.read_text()[-2000:]}")
        with suppress(DSecError):
            probe.mark()
            probe.publish("ready", b"yes")
            return True
        return False

    wait_until(takes_writes, "the S3 server", interval_s=0.05)
