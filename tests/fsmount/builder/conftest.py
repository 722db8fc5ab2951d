import io

import pytest

from dsec.fsmount.build.builder import build
from dsec.fsmount.build.requests import Request
from dsec.fsmount.trees.stored import read_stack
from dsec.stacks import FromArchive
from dsec.store.layers import LayerStore
from dsec.store.uploads import put_upload, upload_key
from tests.support.stores import folder_store


class Builder:
    def __init__(self, folder):
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.home = folder
        self.store = LayerStore(folder_store(folder / "store"))

    def request(self, work, **more):
        return Request(work=work, home=str(self.home), scratch=str(self.scratch), **more)

    def run(self, work, **more):
        return build(self.request(work, **more))

    def upload(self, data):
        return put_upload(self.store.objects, io.BytesIO(data))

    def archive(self, data, tag="", **more):
        return self.run(FromArchive(upload=self.upload(data), tag=tag), **more).stack

    def file(self, work):
        return self.store.objects.read(upload_key(self.run(work).file))

    def tree(self, stack):
        return read_stack(self.store, stack.layers, stack.on_host)


@pytest.fixture
def builder(tmp_path):
    return Builder(tmp_path)
