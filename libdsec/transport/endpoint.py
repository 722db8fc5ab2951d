"""Where a daemon listens, and the token to show it."""

import os
import re
import ssl
from urllib.parse import urlsplit

from dsec.errors import InvalidRequest
from dsec.home import UNIX_SCHEME, default_url
from dsec.tls import client_context, is_loopback, pinned_context

# A socket's path may hold a comma.
_BETWEEN_URLS = re.compile(r"\s*,\s*(?=\w+://)")


class Endpoint:
    def __init__(self, url: str, token: str) -> None:
        self.url = url.strip()
        self.token = token.strip()
        if not (self.token.isascii() and self.token.isprintable()):
            raise InvalidRequest("the token is not one line of ASCII; check DSEC_TOKEN")
        # Set for a Unix socket. The rest then only fill in the HTTP request.
        self.socket_path: str | None = None
        self.tls, self.host, self.port, self.path_prefix = False, "localhost", 80, ""
        # Of a node's certificate, in a ticket's URL.
        self._fingerprint = ""
        # One for each address, where `url` has several with commas between them.
        self.choices: tuple[Endpoint, ...] = ()
        if len(urls := _BETWEEN_URLS.split(self.url)) > 1:
            self.choices = tuple(Endpoint(each, token) for each in urls)
            self.path_prefix = self.choices[0].path_prefix
            if any(each.path_prefix != self.path_prefix for each in self.choices):
                raise InvalidRequest(f"the addresses in {url!r} must all have the same path")
            return
        if self.url.startswith(f"{UNIX_SCHEME}/") and "\0" not in self.url:
            self.socket_path = self.url.removeprefix(UNIX_SCHEME)
            return
        try:
            parts = urlsplit(self.url)
            plain = self.url.isascii() and self.url.isprintable() and " " not in self.url
            if not (plain and parts.scheme in ("http", "https") and parts.hostname):
                raise ValueError(self.url)
            self.tls = parts.scheme == "https"
            self.host, self.port = parts.hostname, parts.port or (443 if self.tls else 80)
            self.path_prefix = parts.path.rstrip("/")
            self.url, self._fingerprint = self.url.partition("#")[0], parts.fragment
        except ValueError:
            raise InvalidRequest(
                f"{url!r} is not a cluster's URL; write it like http://HOST:PORT or unix:///PATH"
            ) from None
        if not (self.tls or is_loopback(self.host)):
            raise InvalidRequest(
                f"{self.url} would send the token in the clear; off loopback, write https://"
            )

    def tls_context(self) -> ssl.SSLContext:
        if self._fingerprint:
            return pinned_context(self._fingerprint)
        return client_context(os.environ.get("DSEC_CA", ""))


def find_endpoint(url: str | None, token: str | None) -> Endpoint:
    """Fill in from the environment what the caller left out."""
    if token is None:
        # A private cluster's socket knows its caller, and would refuse another cluster's token.
        private = url and url.startswith(UNIX_SCHEME) and url != default_url()
        token = "" if private else os.environ.get("DSEC_TOKEN", "")
    return Endpoint(url or default_url(), token)
