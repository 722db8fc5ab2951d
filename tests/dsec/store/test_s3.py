"""How an S3 store finds its keys, and what it says when it can't be used."""

import asyncio
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from benchmarks.harness.ports import free_ports
from dsec.config import load_config
from dsec.errors import InvalidRequest, StorageFailed, Unavailable
from dsec.store import s3 as driver
from dsec.store.chunks import Chunk, read_chunk
from dsec.store.credentials import keys_in
from dsec.store.keys import digest_of
from dsec.store.threads import off_loop

CALLS = [
    lambda store: store.read("a"),
    lambda store: store.stat("a"),
    lambda store: store.holds_any("a"),
    lambda store: store.mark(),
    lambda store: store.delete("a"),
]


@pytest.fixture(autouse=True)
def no_keys_of_the_developers(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_PROFILE"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
def mock():
    """A server on loopback that answers all with one status, and quotes the request's headers."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            server.asked.append(self.path)
            body = f"<Error><Code>Mocked</Code>{self.headers}</Error>".encode()
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_PUT = answer  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.status = [], 403
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_keys_come_from_the_environment_or_the_usual_file(s3, monkeypatch):
    keys = keys_in(s3.server.credentials_file)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(s3.server.credentials_file))
    s3.open(credentials_file="").mark()
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys.key_id)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys.secret)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.server.endpoint)
    assert s3.open(credentials_file="", endpoint="").is_marked()

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert s3.open().is_marked()
    for call in CALLS:
        with pytest.raises(
            StorageFailed, match=r"answered 403.*credentials, which came from the AWS_"
        ):
            call(s3.open(credentials_file=""))


def test_plain_http_needs_no_certificates_on_the_host(s3, monkeypatch, tmp_path):
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    (store := s3.open()).mark()
    assert store.is_marked()


def test_the_cloud_is_asked_for_keys_only_if_the_settings_say_so(s3, mock, monkeypatch):
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", mock.url)
    with pytest.raises(StorageFailed, match="has no credentials"):
        s3.open(credentials_file="").is_marked()
    assert mock.asked == []


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [("hunter2", 0o600, "must have a line"), ("[other]", 0o600, "must have"), ("", 0o644, "chmod")],
)
def test_a_bad_file_of_keys_is_refused_and_not_quoted(s3, tmp_path, text, mode, cause):
    (path := tmp_path / "keys").write_text(text)
    path.chmod(mode)
    with pytest.raises(StorageFailed, match=cause) as raised:
        s3.open(credentials_file=str(path)).is_marked()
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("status", "kind"), [(403, StorageFailed), (503, Unavailable)])
def test_an_answer_that_quotes_the_keys_is_not_repeated(s3, mock, monkeypatch, status, kind):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN"):
        monkeypatch.setenv(f"AWS_{name}", "hunter2")
    mock.status = status
    with pytest.raises(kind, match=f"answered {status} Mocked") as raised:
        s3.open(credentials_file="", endpoint=mock.url).read("a")
    assert "hunter2" not in str(raised.value)
    assert raised.value.__suppress_context__


def test_a_server_that_is_down_is_away_and_damages_nothing(s3):
    store = s3.open(endpoint=f"http://127.0.0.1:{free_ports(1)[0]}")
    # The client gives no cause for a write.
    with pytest.raises(Unavailable, match=r"no answer from http://127"):
        store.mark()
    with pytest.raises(Unavailable, match=r"no answer from http://127.*connection refused"):
        read_chunk(store, Chunk(digest_of(b""), 0))


def test_a_bucket_that_is_gone_is_away(s3):
    with pytest.raises(Unavailable):
        s3.open(location="s3://no-such-bucket").read("a")


async def test_a_server_that_hangs_is_away_and_holds_up_no_other_thread(s3, monkeypatch):
    (store := s3.open()).mark()
    assert store.is_marked()
    monkeypatch.setattr(driver, "_REQUEST_S", 0.05)
    with s3.frozen():
        stuck = [asyncio.create_task(off_loop(lambda: store.stat("a"))) for _ in range(50)]
        for patience_s, call in ((0.05, store.now_ns), (30, s3.open().is_marked)):
            with pytest.raises(Unavailable, match=r"does not answer|timed out"):
                await off_loop(call, patience_s)
        await asyncio.to_thread(int)
        assert not any(task.done() for task in stuck)
    assert await asyncio.gather(*stuck) == [None] * 50


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('location = "gs://bucket"', "a folder, or s3://BUCKET/PREFIX"),
        ('location = "s3://me:hunter2@bucket"', "a folder, or s3://BUCKET/PREFIX"),
        ('location = ""', "a folder, or"),
        ('location = "s3://b"\nendpoint = "https://me:hunter2@host"', "with no login"),
        ('endpoint = "https://host"', "its location is not s3://"),
    ],
)
def test_bad_settings_are_refused(tmp_path, text, cause):
    (path := tmp_path / "dsec.toml").write_text(f"[store]\n{text}")
    with pytest.raises(InvalidRequest, match=re.escape(cause)) as raised:
        load_config(path)
    assert "hunter2" not in str(raised.value)
