import asyncio
import subprocess

import pytest

from dsec.config import RegistryConfig
from dsec.errors import InvalidRequest, NotFound
from dsec.fsmount.build import image
from dsec.registry.client import resolve
from dsec.registry.reference import parse_reference
from tests.support.oci import Blobs, digest, member, mock_registry, real_registry, tar
from tests.support.trees import contents

BASE = tar("etc/", member("etc/secret", b"private"))


def pull(builder, reference):
    source = asyncio.run(resolve(parse_reference(reference), None, RegistryConfig()))
    return builder.run(source).stack


@pytest.mark.parametrize("options", [["--format=v2s2"], ["--dest-compress-format=zstd"]])
def test_an_image_imports_from_a_real_registry(builder, tmp_path, options):
    blobs = Blobs()
    ours = blobs.image(BASE, tar("etc/.wh.secret", "app"), BASE, tag=None, Env=["A=1"])
    blobs.index(blobs.image(tar("other"), architecture="mips", tag=None), ours)
    layout = blobs.layout(tmp_path / "layout")
    with real_registry(tmp_path) as address:
        copy = ["skopeo", "copy", "--all", "--dest-tls-verify=false", *options]
        subprocess.check_output([*copy, f"oci:{layout}:latest", f"docker://{address}/team/app:1"])
        stack = pull(builder, f"{address}/team/app:1")
        with pytest.raises(NotFound, match="team/app:2"):
            pull(builder, f"{address}/team/app:2")
    assert contents(builder.tree(stack)) == {"app": b"", "etc/secret": b"private"}
    assert stack == builder.archive(blobs.archive())


def test_a_layer_that_images_share_is_downloaded_and_converted_once(builder, monkeypatch):
    converted, unpack = [], image.Unpacked
    monkeypatch.setattr(image, "Unpacked", lambda *args: converted.append(1) or unpack(*args))
    blobs = Blobs()
    shared, _ = blobs.layers_of(blobs.image(BASE, tar("one"), tag="1"))
    blobs.image(tar("two"), BASE, tag="2")
    with mock_registry(blobs) as registry, mock_registry(blobs) as another:
        first, second = (pull(builder, f"{registry.address}/a{tag}:{tag}") for tag in "12")
        assert pull(builder, f"{another.address}/a:1") == first
    assert first.layers[0] == second.layers[1]
    assert [r.command for r in registry.requests if r.path.endswith(shared)] == ["GET", "HEAD"]
    assert len(converted) == 3


def test_a_registry_gets_no_layer_just_by_naming_it(builder):
    with mock_registry() as honest, mock_registry() as liar:
        (blob,) = honest.blobs.layers_of(honest.blobs.image(BASE))
        pull(builder, f"{honest.address}/a")

        liar.blobs.image(BASE)
        del liar.blobs[blob]
        with pytest.raises(NotFound):
            pull(builder, f"{liar.address}/a")
        liar.blobs.image(tar("own"))
        pull(builder, f"{liar.address}/a")
        liar.blobs.image(tar("own"), diff_ids=[digest(BASE)])
        with pytest.raises(InvalidRequest, match="wrong digest"):
            pull(builder, f"{liar.address}/a")


def test_a_repository_gets_no_layer_of_another_just_by_naming_it(builder):
    with mock_registry() as registry:
        (blob,) = registry.blobs.layers_of(registry.blobs.image(BASE))
        pull(builder, f"{registry.address}/private")
        registry.intercept = lambda request: (
            request.path == f"/v2/own/blobs/{blob}" and request.answer(404)
        )
        with pytest.raises(NotFound):
            pull(builder, f"{registry.address}/own")
