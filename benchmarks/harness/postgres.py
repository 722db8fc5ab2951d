"""A real, private PostgreSQL server, for benchmarks and tests. It is Debian's build."""

import json
import os
import pwd
import secrets
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from benchmarks.harness.packages import install_packages, need_module
from benchmarks.harness.ports import free_ports
from benchmarks.harness.scratch import scratch
from benchmarks.harness.timing import wait_until

USER = "dsec"


class Server:
    """Its settings are PostgreSQL's defaults, so a commit waits for the disk."""

    def __init__(self, folder: Path, host: str, wrapper: Sequence[str]) -> None:
        self.host, (self.port,) = host, free_ports(1)
        self.password_file = folder / "password"
        self.log = folder / "postgres.log"
        self._folder = folder
        self._wrapper = wrapper
        self._programs = _find_programs()
        self._process: subprocess.Popen[bytes] | None = None
        # It refuses to run as root.
        self._account = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    def url(self, database: str, port: int | None = None) -> str:
        return f"postgresql://{USER}@{self.host}:{port or self.port}/{database}"

    def config(self, database: str, **changes: object) -> str:
        """For dsec.toml."""
        settings = {"url": self.url(database), "password_file": str(self.password_file)} | changes
        return "[database]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in settings.items())

    def new_database(self, options: str = "") -> str:
        """Its owner is `USER`, who is no superuser."""
        name = f"dsec_{secrets.token_hex(4)}"
        self.sql("postgres", f"CREATE DATABASE {name} OWNER {USER} {options}")
        return name

    def connect(self, database: str) -> Any:
        """A psycopg connection of the superuser, by the Unix socket."""
        import psycopg

        place = {"host": str(self._folder / "run"), "port": self.port}
        return psycopg.connect(dbname=database, user="postgres", autocommit=True, **place)

    def sql(self, database: str, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
        with self.connect(database) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else []

    def create(self) -> None:
        for folder in (self._folder / "data", self._folder / "run"):
            folder.mkdir(mode=0o700)
            os.chown(folder, self._account.pw_uid, self._account.pw_gid)
        options = ("--encoding=UTF8", "--locale=C.UTF-8", "--auth-local=trust", "--no-sync")
        if self._spawn("initdb", "--username=postgres", *options).wait():
            raise click.ClickException(f"initdb failed: {self.log.read_text()[-2000:]}")
        rules = "local all postgres trust\nhost all all all scram-sha-256\n"
        (self._folder / "data" / "pg_hba.conf").write_text(rules)
        self.start()
        self.password_file.write_text(f"{(password := secrets.token_hex(16))}\n")
        self.sql("postgres", f"CREATE ROLE {USER} LOGIN PASSWORD '{password}'")

    def start(self) -> None:
        import psycopg

        place = ("-h", self.host, "-p", str(self.port), "-k", str(self._folder / "run"))
        process = self._process = self._spawn("postgres", *place)

        def answers() -> bool:
            if process.poll() is not None:
                raise click.ClickException(f"PostgreSQL ended: {self.log.read_text()[-2000:]}")
            with suppress(psycopg.OperationalError):
                return bool(self.sql("postgres", "SELECT 1"))
            return False

        wait_until(answers, "PostgreSQL", interval_s=0.05)

    def stop(self, *, abruptly: bool = False) -> None:
        """After an abrupt stop, the next start has to replay the log, as after a crash."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT if abruptly else signal.SIGINT)
            self._process.wait()

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        uid, gid = self._account.pw_uid, self._account.pw_gid
        become = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups"]
        argv = [*self._wrapper, *(become if os.geteuid() == 0 else ()), self._programs / program]
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [*argv, "-D", self._folder / "data", *arguments], cwd="/", stdout=log, stderr=log
            )


@contextmanager
def postgres(host: str = "127.0.0.1", wrapper: Sequence[str] = ()) -> Iterator[Server]:
    """It listens on `host`. A `wrapper`, such as `nsenter --net=...`, must exec its command."""
    need_module("psycopg", "psycopg[binary]")
    with scratch("postgres") as folder:
        os.chmod(folder, 0o755)
        server = Server(folder, host, wrapper)
        try:
            server.create()
            yield server
        finally:
            server.stop(abruptly=True)


def _find_programs() -> Path:
    def find() -> Path | None:
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        found = debian[-1] if debian else shutil.which("initdb")
        return Path(found).resolve().parent if found else None

    if not find():
        install_packages(["postgresql"])
    if not (programs := find()):
        raise click.ClickException("found no initdb, though PostgreSQL is installed")
    return programs
