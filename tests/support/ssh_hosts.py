"""Hosts on one switch, in network namespaces of their own. Some run a real sshd. For root."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.harness.netlab import Host
from benchmarks.harness.packages import need_conda_program, need_programs
from benchmarks.harness.timing import run
from dsec.certificates import Authority, new_key
from dsec.home import Home
from dsec.qos.network.namespaces import new_namespace
from tests.support.waiting import wait_until

_ALL_PROTOCOLS = socket.htons(3)
# An ordinary user of every host.
_ADA = 65532
# Each has a /var of its own, so it sees no other's home, and the usual DSEC_HOME is its own.
_BOOT = """
mount --bind "$1" /var
mount --bind /var/passwd /etc/passwd
mount -t tmpfs tmpfs /run
mkdir /run/sshd /var/empty /var/tmp
hostname "$2"
exec "$3" -D -e -f /var/sshd_config
"""
_SERVE_S3 = """
import sys
from pathlib import Path
from benchmarks.harness.seaweedfs import seaweedfs
folder = Path(sys.argv[1])
with seaweedfs(folder, sys.argv[2], folder / "s3.pem") as server:
    print(server.config("s3://dsec/store"), flush=True)
    sys.stdin.read()
"""


class Lan:
    def __init__(self, stack, folder):
        need_programs({"ssh": "openssh-client", "ip": "iproute2"})
        self._stack, self.folder = stack, folder
        self._switch = self._namespace()
        self._switch.run("ip link add switch type bridge; ip link set switch up")
        self.user_key = new_ssh_key(folder / "user_key")
        # The site's own, for its S3 server.
        self._authority = Authority("site", os.urandom(32))
        self.site_ca = folder / "site-ca.pem"
        self.site_ca.write_text(self._authority.certificate)

    def _namespace(self):
        with open("/proc/thread-self/ns/net", "rb") as own:
            host = Host(new_namespace(own.fileno(), {"ipv4/ip_forward": 0}))
        self._stack.callback(os.close, host.namespace)
        host.path = f"/proc/{os.getpid()}/fd/{host.namespace}"
        return host

    def host(self, number):
        host = self._namespace()
        host.address = f"198.51.100.{number}"
        self._switch.run(
            f"ip link add port{number} master switch up type veth peer name lan netns {host.path}"
        )
        host.run(f"ip address add {host.address}/24 dev lan; ip link set lan up; ip link set lo up")
        return host

    def ssh_host(self, number, name):
        host, var = self.host(number), self.folder / name
        (var / "lib").mkdir(parents=True)
        host.name, host.home = name, Home(var / "lib/dsec")
        host.public_key = Path(f"{new_ssh_key(var / 'host_key')}.pub").read_text()
        users = Path("/etc/passwd").read_text()
        users += (
            f"sshd:x:65533:65533::/var/empty:/bin/false\nada:*:{_ADA}:{_ADA}::/var/ada:/bin/sh\n"
        )
        (var / "passwd").write_text(users)
        (var / "ada").mkdir()
        os.chown(var / "ada", _ADA, _ADA)
        (var / "authorized_keys").write_text(Path(f"{self.user_key}.pub").read_text())
        (var / "site-ca.pem").write_text(self._authority.certificate)
        (var / "sshd_config").write_text(
            f"ListenAddress {host.address}\nHostKey /var/host_key\nPidFile none\nStrictModes no\n"
            "AuthorizedKeysFile /var/authorized_keys\nSetEnv SSL_CERT_FILE=/var/site-ca.pem\n"
        )
        sshd, log = need_conda_program("sshd", "openssh"), var / "sshd.log"
        with host.entered(), log.open("wb") as output:
            command = ["unshare", "--mount", "--uts", "sh", "-ec", _BOOT, "-", var, name, sshd]
            host.sshd = self._stack.enter_context(subprocess.Popen(command, stderr=output))
        self._stack.callback(host.sshd.terminate)
        self._stack.callback(stop_node, host)
        wait_until(lambda: "listening" in log.read_text() or host.sshd.poll() is not None)
        assert host.sshd.poll() is None, log.read_text()
        return host

    def s3_server(self, host):
        """By HTTPS. Returns the [store] section."""
        (folder := self.folder / "s3").mkdir()
        key, public_key = new_key()
        certificate = self._authority.certify(public_key, "s3", [host.address])
        (folder / "s3.pem").write_text(certificate + key)
        need_conda_program("weed", "seaweedfs")
        with host.entered():  # In a process of its own, since the S3 client's threads stay there.
            process = subprocess.Popen(
                [sys.executable, "-c", _SERVE_S3, folder, host.address],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=Path(__file__).parents[2],
                env=os.environ | {"SSL_CERT_FILE": str(self.site_ca)},
                text=True,
            )
        self._stack.enter_context(process)
        section = ""
        while (line := process.stdout.readline()).strip():
            section += line
        assert section, "SeaweedFS did not start"
        return section

    @contextmanager
    def recording(self):
        """Yields the bytes that cross the switch."""
        with self._switch.entered():
            tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, _ALL_PROTOCOLS)
        seen, is_over = bytearray(), threading.Event()
        tap.settimeout(0.1)

        def record():
            while not is_over.is_set():
                with suppress(TimeoutError):
                    seen.extend(tap.recv(1 << 17))

        with tap:
            (thread := threading.Thread(target=record)).start()
            try:
                yield seen
            finally:
                is_over.set()
                thread.join()


def new_ssh_key(path):
    run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", path])
    return path


def stop_node(host):
    if complete := next(host.home.path.glob("releases/*/complete"), None):
        dsec = f"/var/lib/dsec/releases/{complete.parent.name}/bin/dsec"
        there = ["nsenter", "--mount", "--net", f"--target={host.sshd.pid}"]
        run([*there, "env", "-u", "DSEC_HOME", dsec, "down", "--force"])
