"""Makes tars and OCI images by hand, and serves images from a registry that can misbehave."""

import gzip
import hashlib
import io
import json
import socket
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from benchmarks.harness.ports import free_ports
from dsec.registry.manifests import OCI_INDEX, OCI_MANIFEST, own_platform
from tests.support.waiting import wait_until

ARCHITECTURE = own_platform().architecture


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def member(name, data=b"", symlink=None, hard_link=None, **fields):
    """A name that ends in a slash is a folder."""
    info = tarfile.TarInfo(name)
    info.size, info.mtime = len(data), 1_700_000_000
    if name.endswith("/"):
        info.type, info.mode = tarfile.DIRTYPE, 0o755
    elif symlink or hard_link:
        info.type = tarfile.SYMTYPE if symlink else tarfile.LNKTYPE
        info.linkname = symlink or hard_link
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def tar(*members):
    """Each is a `member`, or just its name."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for each in members:
            info, data = member(each) if isinstance(each, str) else each
            archive.addfile(info, io.BytesIO(data))
    return packed.getvalue()


class Blobs(dict):
    """Contents by digest. `tags` has the descriptors of the images that were given one."""

    def __init__(self):
        self.tags = {}

    def add(self, media_type, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self[digest(data)] = data
        return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

    def image(self, *layers, tag="latest", architecture=ARCHITECTURE, diff_ids=None, **defaults):
        platform = {"os": "linux", "architecture": architecture}
        rootfs = {"type": "layers", "diff_ids": diff_ids or [digest(layer) for layer in layers]}
        config = platform | {"rootfs": rootfs, "config": defaults}
        kind = "application/vnd.oci.image.layer.v1.tar+gzip"
        manifest = {
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": self.add("application/vnd.oci.image.config.v1+json", config),
            "layers": [self.add(kind, gzip.compress(layer, 1, mtime=0)) for layer in layers],
        }
        return self._tagged(self.add(OCI_MANIFEST, manifest) | {"platform": platform}, tag)

    def index(self, *images, tag="latest"):
        index = {"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": images}
        return self._tagged(self.add(OCI_INDEX, index), tag)

    def _tagged(self, descriptor, tag):
        if tag:
            self.tags[tag] = descriptor
        return descriptor

    def layers_of(self, image):
        return [layer["digest"] for layer in json.loads(self[image["digest"]])["layers"]]

    def files(self):
        name = "org.opencontainers.image.ref.name"
        listed = [each | {"annotations": {name: tag}} for tag, each in self.tags.items()]
        return {
            "oci-layout": b'{"imageLayoutVersion": "1.0.0"}',
            "index.json": json.dumps({"schemaVersion": 2, "manifests": listed}).encode(),
            **{f"blobs/{key.replace(':', '/')}": data for key, data in self.items()},
        }

    def archive(self, prefix=""):
        return tar(*(member(prefix + name, data) for name, data in self.files().items()))

    def layout(self, folder):
        for name, data in self.files().items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return folder


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.requests.append(self)
        if server.intercept(self):
            return
        name = self.path.partition("?")[0].rpartition("/")[2]
        data = server.blobs.get(server.blobs.tags.get(name, {"digest": name})["digest"])
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        if data is None:
            self.answer(404, b'{"errors": [{"message": "manifest unknown"}]}')
        else:
            self.answer(206 if start else 200, data[start:])

    do_HEAD = do_POST = do_GET  # noqa: N815

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | dict(headers)).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)
        return True

    def handle(self):
        # A client tries TLS first, and this server would wait for the end of its first line.
        if self.connection.recv(1, socket.MSG_PEEK) == b"\x16":
            self.connection.recv(65536)
            self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def log_message(self, *_):
        pass


@contextmanager
def mock_registry(blobs=None):
    """Its `intercept` sees each request first, and may return `request.answer(...)`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.blobs, server.requests = Blobs() if blobs is None else blobs, []
        server.intercept = lambda request: False
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def real_registry(folder):
    """Debian's docker-registry on loopback. It gives HOST:PORT."""
    host, [port] = "127.0.0.1", free_ports(1)
    storage = {"filesystem": {"rootdirectory": str(folder / "registry")}}
    config = {"version": 0.1, "storage": storage, "http": {"addr": f"{host}:{port}"}}
    (path := folder / "registry.yml").write_text(json.dumps(config))

    def listens():
        with socket.socket() as client:
            return client.connect_ex((host, port)) == 0

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["docker-registry", "serve", path], **quiet) as process:
        try:
            wait_until(listens, "the registry")
            yield f"{host}:{port}"
        finally:
            process.kill()
