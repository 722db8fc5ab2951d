"""A real Debian, from debootstrap through skopeo and a real registry, beside umoci and runc."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support import features
from tests.support.oci import real_registry

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

DEBIAN_ROOT = Path(__file__).parents[2] / "scripts/debian-root"
# The platform supplies these, whatever the image has there.
MOUNTED = ("dev", "proc", "sys", "run/dsec")
WRITTEN = ("etc/hostname", "etc/hosts", "etc/resolv.conf")
# Their times are those of the platform's writing in them.
TOUCHED = (".", "./etc", "./run")
LISTING = r"""
    prune=({prune})
    find . \( "${{prune[@]}}" \) -prune -o -type d -printf '%p\t%y %m {owner}\t%T@\n' \
        -o -printf '%p\t%y %m {owner} %s %n %l\t%T@\n'
    find . \( "${{prune[@]}}" \) -prune -o -type f -exec md5sum {{}} +
"""
PACKAGE = """
    mkdir -p /tmp/hello/DEBIAN /tmp/hello/usr/bin && cd /tmp/hello
    printf '%s\\n' 'Package: hello' 'Version: 1' 'Architecture: all' 'Maintainer: DSec' \\
        'Description: greets' >DEBIAN/control
    printf '#!/bin/sh\\necho configured >/etc/hello\\n' >DEBIAN/postinst
    printf '#!/bin/sh\\necho hello from a package\\n' >usr/bin/hello
    chmod 755 DEBIAN/postinst usr/bin/hello
    dpkg-deb --build . /tmp/hello.deb && dpkg -i /tmp/hello.deb
"""


def run(*argv, **arguments):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **arguments).stdout


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    """Debian, and a second layer that deletes its manuals' folder."""
    folder = tmp_path_factory.mktemp("debian")
    image = f"--image={folder}/layout:bookworm"
    run("umoci", "init", f"--layout={folder}/layout")
    run("umoci", "new", image)
    run("umoci", "raw", "add-layer", image, run(DEBIAN_ROOT).strip())
    run("umoci", "insert", image, "--whiteout", "/usr/share/man")
    run("umoci", "config", image, "--config.env=FLAVOUR=minbase", "--config.workingdir=/srv")
    return f"{folder}/layout:bookworm"


@pytest.fixture(scope="module")
def reference(layout, tmp_path_factory):
    with real_registry(tmp_path_factory.mktemp("registry")) as address:
        pushed = f"{address}/debian:bookworm"
        run("skopeo", "copy", "--dest-tls-verify=false", f"oci:{layout}", f"docker://{pushed}")
        yield pushed


@pytest.fixture(scope="module")
def unpacked(layout, tmp_path_factory):
    if os.geteuid() != 0:
        pytest.skip("umoci keeps owners only with CAP_CHOWN")
    bundle = tmp_path_factory.mktemp("umoci") / "bundle"
    run("umoci", "unpack", f"--image={layout}", bundle)
    return bundle / "rootfs"


@pytest.fixture(params=["cluster", "rootless_cluster"])
def either(request, reference):
    """Root's cluster or an ordinary user's, with `_debian`: a name that no registry takes."""
    cluster = request.getfixturevalue(request.param)
    cluster.run(f"dimage import docker://{reference} _debian")
    return cluster


def tree_in(listing):
    lines = (line.split("\t") for line in listing.splitlines())
    return {tuple(fields[:2] if fields[0] in TOUCHED else fields) for fields in lines}


def test_the_tree_inside_is_what_umoci_unpacks(either, unpacked):
    script = LISTING.format(
        prune=" -o ".join(f"-path ./{path}" for path in MOUNTED + WRITTEN),
        owner="%U:%G" if features.has(either, "subordinate ids") else "",
    )
    inside = tree_in(either.output("drun --image _debian -D / bash -e", stdin=script))
    outside = tree_in(run("bash", "-ec", script, cwd=unpacked))
    assert len(outside) > 5000
    assert (sorted(inside - outside)[:20], sorted(outside - inside)[:20]) == ([], [])


def test_a_package_installs_and_is_in_the_snapshot(either):
    task = either.finish("--image _debian --snapshot _greeter", stdin=f"#!/bin/sh -e\n{PACKAGE}")
    assert task["state"] == "COMPLETED", task
    script = "hello; cat /etc/hello; dpkg --verify hello; echo $FLAVOUR $PWD"
    output = either.output(f"drun --image _greeter sh -ec '{script}'")
    assert output == "hello from a package\nconfigured\nminbase /srv\n"


def test_an_exported_snapshot_runs_under_runc(cluster, reference):
    if os.geteuid() != 0:
        pytest.skip("umoci keeps owners only with CAP_CHOWN")
    script = f"#!/bin/sh -e\n{PACKAGE}\nrm /usr/bin/tac"
    task = cluster.finish(f"--image {reference} --snapshot exported", stdin=script)
    assert task["state"] == "COMPLETED", task
    cluster.run("dsnap export exported image.tar")
    cluster.run("skopeo copy oci-archive:image.tar oci:layout:x; umoci unpack --image layout:x b")
    config = json.loads((path := cluster.folder / "b/config.json").read_text())
    argv = ["sh", "-ec", "hello; echo $FLAVOUR $PWD; test ! -e /usr/bin/tac"]
    config["process"] |= {"args": argv, "terminal": False, "rlimits": []}
    config["linux"].pop("resources", None)
    path.write_text(json.dumps(config))
    output = cluster.output(f"runc --root state run --bundle b {cluster.folder.name}")
    assert output == "hello from a package\nminbase /srv\n"
