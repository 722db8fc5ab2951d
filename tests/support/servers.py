"""Servers for sandboxes to reach, each on a socket that the test has bound."""

import io
import socket
import ssl
import subprocess
import threading
import zipfile
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

WHEEL = "greeting-1.0-py3-none-any.whl"


@contextmanager
def serving(listener, handle):
    """`handle` gets each connection, in a thread. Yields the port."""

    def one(connection):
        with connection, suppress(OSError):
            handle(connection)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=one, args=[listener.accept()[0]], daemon=True).start()

    listener.listen(128)
    threading.Thread(target=accept, daemon=True).start()
    with listener:
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def loopback():
    return socket.create_server(("127.0.0.1", 0))


def greet(connection):
    """Says who is calling, and then echoes."""
    connection.sendall(f"{connection.getpeername()[0].removeprefix('::ffff:')}\n".encode())
    while data := connection.recv(1 << 16):
        connection.sendall(data)


class Web(BaseHTTPRequestHandler):
    """A package index. Any other path gives the request's host and path, and its body."""

    protocol_version = "HTTP/1.1"
    asked = Counter()

    def do_GET(self):
        self.asked[self.path] += 1
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = {
            "/simple/greeting/": f'<a href="/files/{WHEEL}">{WHEEL}</a>'.encode(),
            f"/files/{WHEEL}": _wheel(),
        }.get(self.path, f"{self.headers['Host']}{self.path}\n".encode() + body)
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


def web(connection):
    Web(connection, ("", 0), None)


def secure_web(folder, *hosts):
    """A handler, and the certificate by which to trust it."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    names = ",".join(f"DNS:{host}" for host in hosts)
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = ["-keyout", key, "-out", certificate, "-addext", f"subjectAltName={names}"]
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def handle(connection):
        with context.wrap_socket(connection, server_side=True) as secured:
            web(secured)

    return handle, certificate.read_bytes()


def _wheel():
    files = {
        "greeting.py": "print('hello from the index')",
        "greeting-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n",
        "greeting-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "greeting-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(data := io.BytesIO(), "w") as wheel:
        for name, text in files.items():
            wheel.writestr(zipfile.ZipInfo(name), text)
    return data.getvalue()
