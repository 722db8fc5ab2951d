"""Maps the top-level folders into the `dsec` package, and builds the agent."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Command, Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build import build

# Installed below `dsec`, so that they can't clash with a user's own `scheduler.py`.
PARTS = ["backends", "commands", "contrib", "dsecctld", "dsecslurmd", "fsmount", "qos", "scheduler"]
AGENT = Path("backends/agent")


def packages_in(folder, name):
    links = [pattern for part in PARTS for pattern in (part, f"{part}.*")]
    below = find_packages(folder, exclude=links if folder == "dsec" else [])
    return [name, *(f"{name}.{package}" for package in below)]


class BuildAgent(Command):
    """Compiles the static agent. Without a compiler the client alone is installed."""

    editable_mode = False

    def initialize_options(self):
        self.build_lib = None

    def finalize_options(self):
        self.set_undefined_options("build_py", ("build_lib", "build_lib"))

    def get_source_files(self):
        return sorted(map(str, AGENT.glob("*.[ch]")))

    def run(self):
        folder = AGENT if self.editable_mode else Path(self.build_lib, "dsec", AGENT)
        folder.mkdir(parents=True, exist_ok=True)
        flags = shlex.split(os.environ.get("CFLAGS", ""))
        command = ["sh", str(AGENT / "build.sh"), str(folder / "dsec-agent"), *flags]
        if sys.platform != "linux" or subprocess.run(command, check=False).returncode:
            self.warn("the agent was not built: this install is a client, and can't run a node")


class Build(build):
    sub_commands = [*build.sub_commands, ("build_agent", None)]


class PlatformWheel(bdist_wheel):
    """The agent binds a wheel to a processor, but to no version of Python."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


class NativeDistribution(Distribution):
    def has_ext_modules(self):
        return True


setup(
    packages=[
        *packages_in("dsec", "dsec"),
        *packages_in("libdsec", "libdsec"),
        *(package for part in PARTS for package in packages_in(part, f"dsec.{part}")),
    ],
    package_dir={"dsec": "dsec", "libdsec": "libdsec", **{f"dsec.{part}": part for part in PARTS}},
    package_data={
        "": ["py.typed", "*.pyi", "*.mako", "*.sh"],
        "dsec.qos.network": ["*.c"],
        "dsec.dsecctld.dashboard": ["static/*"],
    },
    include_package_data=False,
    cmdclass={"build": Build, "build_agent": BuildAgent, "bdist_wheel": PlatformWheel},
    distclass=NativeDistribution,
)
