import io
import tarfile

import pytest

from dsec import guest_kernel
from dsec.config import VmConfig
from dsec.errors import Unsupported


def package_of(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return b"!<arch>\n%-48s%-10d`\n" % (b"data.tar", len(data.getvalue())) + data.getvalue()


def test_a_kernel_that_is_too_old_is_refused_for_what_it_lacks(tmp_path):
    files = {"./boot/vmlinuz-6.1": bytes(2048), "./boot/config-6.1": b"\nCONFIG_PVH=y"}
    (package := tmp_path / "old.deb").write_bytes(package_of(files))
    config = VmConfig(kernel_folder=str(tmp_path / "kernels"), kernel_package=str(package))
    with pytest.raises(Unsupported, match=r"its kernel 6\.1 lacks VIRTIO_CONSOLE.*6\.12 or later"):
        guest_kernel.prepare(config)
    assert guest_kernel.find(config) is None
