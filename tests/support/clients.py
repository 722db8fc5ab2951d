"""Other projects' own clients, unmodified. Each gets an environment of its own at its first use."""

import fcntl
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

_UV = "uv==0.13.15"
_FOLDER = Path(sys.prefix, "clients")
_CHECKS = Path(__file__).parents[1] / "contrib/clients"


def python_with(*requirements):
    """A Python that has these, and behind them all that the tests' own has."""
    _FOLDER.mkdir(exist_ok=True)
    home = _FOLDER / "+".join(requirements).replace("==", "-")
    python, uv = home / "bin/python", _FOLDER / "uv/bin/uv"
    with (_FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not uv.exists():
            _run(sys.executable, "-m", "pip", "install", "--quiet", "--target", uv.parents[1], _UV)
        if not list(home.glob("lib/*/site-packages/project.pth")):
            shutil.rmtree(home, ignore_errors=True)
            _run(uv, "venv", "--quiet", "--no-project", "--python", sys.executable, home)
            _run(uv, "pip", "install", "--quiet", "--python", python, *requirements)
            (packages,) = home.glob("lib/*/site-packages")
            own = sysconfig.get_path("purelib")
            (packages / "project.pth").write_text(f"import site; site.addsitedir({own!r})\n")
    return python


def run_checks(terminal, requirement, name, **variables):
    """Run tests/contrib/clients/NAME with that client installed. Returns pytest's last line."""
    __tracebackhide__ = True
    pytest = [python_with(requirement), "-m", "pytest", "-q", "--tb=short", "--noconftest"]
    settings = ["-c", "/dev/null", "-p", "no:cacheprovider", "-o", "asyncio_mode=auto"]
    # No client finds its user's settings, keys or proxies, or leaves files among them.
    private = {"HOME": str(terminal.folder), "NO_PROXY": "*", "no_proxy": "*"}
    command = [*map(str, pytest), *settings, str(_CHECKS / name)]
    return terminal.output(command, env=private | variables, timeout_s=500).splitlines()[-1]


def start_gateway(terminal, module, *flags):
    """The process, and its URL."""
    flags = flags if "--listen" in flags else (*flags, "--listen", "127.0.0.1:0")
    log = terminal.folder / "gateway.log"
    with log.open("a") as errors:
        process = terminal.start([sys.executable, "-m", module, *flags], stderr=errors)
    url = process.stdout.readline().strip()
    assert url, log.read_text()
    return process, url


def _run(*command):
    subprocess.run(command, check=True)
