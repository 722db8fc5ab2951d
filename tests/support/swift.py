"""OpenStack Swift, the real S3 server that Debian has."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness.packages import install_packages
from benchmarks.harness.ports import free_ports
from benchmarks.harness.s3 import BUCKET, Server, new_keys, wait_until_it_takes_writes

_PROGRAM = Path(__file__).with_name("swift_server.py")
_PROXY = """
[pipeline:main]
pipeline = s3api tempauth slo proxy-server

[app:proxy-server]
use = egg:swift#proxy
account_autocreate = true

[filter:s3api]
use = egg:swift#s3api

[filter:slo]
use = egg:swift#slo

[filter:tempauth]
use = egg:swift#tempauth
user_{account}_{user} = {secret} .admin
"""


@contextmanager
def swift(folder):
    if not Path("/usr/lib/python3/dist-packages/swift").exists():
        install_packages(["python3-swift"])
    keys, [port] = folder / "credentials", free_ports(1)
    key_id, secret = new_keys(keys)
    account, user = key_id.split(":")
    (proxy := folder / "proxy.conf").touch(0o600)
    proxy.write_text(_PROXY.format(account=account, user=user, secret=secret))
    argv = ["/usr/bin/python3", "-I", _PROGRAM, str(port), f"AUTH_{account}/{BUCKET}"]
    with (
        (log := folder / "swift.log").open("wb") as output,
        subprocess.Popen(argv, cwd=folder, stdout=output, stderr=output) as process,
    ):
        server = Server(process.pid, f"http://127.0.0.1:{port}", keys, folder / "data")
        try:
            wait_until_it_takes_writes(server, process, log)
            yield server
        finally:
            process.kill()
