"""Bodies too large for memory, to and from a server that drops its first connection half-way."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dsec import api
from libdsec.transport.blocking import Connection

DATA = os.urandom(5_000_001)


class Dropping(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.tries.append(None)
        self.answer(len(DATA), DATA[: 2_500_000 if len(self.server.tries) == 1 else None])

    def do_PUT(self):
        tries = self.server.tries
        tries.append(self.rfile.read(int(self.headers["Content-Length"]) if tries else 1000))
        if len(tries) > 1:
            self.answer(2, b"{}")

    def answer(self, length, body):
        self.send_response(200)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Dropping) as server:
        server.tries, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_download_that_is_cut_gives_each_byte_once(server):
    pieces = []
    with Connection(server.url, token="") as connection:
        connection.download(
            api.BUILT_FILE, api.BuildRef(build_id=1), lambda p, *_: pieces.append(p)
        )
    assert (len(server.tries), b"".join(pieces)) == (2, DATA)


def test_the_callers_own_failure_to_write_is_not_retried(server):
    def write(*_):
        raise OSError("the disk is full")

    with Connection(server.url, token="") as connection, pytest.raises(OSError, match="disk"):
        connection.download(api.BUILT_FILE, api.BuildRef(build_id=1), write)
    assert len(server.tries) == 1


def test_an_upload_that_is_cut_is_sent_again_from_its_start(server):
    request = api.UploadRef(digest="sha256:" + "0" * 64)
    with Connection(server.url, token="") as connection:
        connection.put(api.UPLOAD, request, len(DATA), lambda: iter([DATA[:9], DATA[9:]]))
    assert server.tries == [DATA[:1000], DATA]
