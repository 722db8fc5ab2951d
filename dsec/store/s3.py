"""A store in an S3 bucket."""

import io
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import IO, TYPE_CHECKING

import obstore
from obstore import store as clients
from obstore.exceptions import BaseError

from dsec.config import StoreConfig
from dsec.errors import DSecError, StorageFailed
from dsec.store.credentials import KeySource
from dsec.store.interface import Draft, Listed, Store
from dsec.units import MIB

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from obstore import ObjectMeta
    from obstore.store import S3Config, S3Credential

# S3 takes 10,000 parts, so an object may have 156G.
_PART_BYTES = 16 * MIB
_CONNECT_S, _REQUEST_S = 5, 20
# A request that writes may have a whole part to send first.
_WRITE_REQUEST_S = 60
# So that a build, which asks for many chunks that are not there, does not ask twice for each.
_MARK_TRUSTED_S = 1
# Keys that were replaced in their file are in use after this long.
_KEYS_TRUSTED = timedelta(minutes=1)
_CAUSES = (
    ("ConnectionRefused", "connection refused"),
    ("TimedOut|Timeout,", "timed out"),
    ("dns error", "its name is unknown"),
    ("(?i)certificate", "its certificate is not trusted"),
    ("(?i)redirect", "the region may be wrong"),
    ("(?i)credential", "no credentials could be had"),
)


class S3Store(Store):
    concurrency = 16
    straggle_s = 30

    def __init__(self, config: StoreConfig, keys: KeySource | None) -> None:
        """Without `keys` it has the role of the machine or the pod."""
        self._config, self._keys = config, keys
        self.location = config.location.rstrip("/")
        self._endpoint = (
            config.endpoint or os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
        )
        self._marked_until = 0.0

    @cached_property
    def _reader(self) -> clients.S3Store:
        return self._connect(_REQUEST_S)

    @cached_property
    def _writer(self) -> clients.S3Store:
        return self._connect(_WRITE_REQUEST_S)

    def _connect(self, timeout_s: float) -> clients.S3Store:
        bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        settings: S3Config = {}
        if self._endpoint:
            settings["endpoint"] = settings["aws_endpoint_url_s3"] = self._endpoint.rstrip("/")
        if self._config.region:
            settings["region"] = self._config.region
        if self._keys:
            self._keys()  # Its error would not come through the client whole.
        is_plain = (self._endpoint or "").startswith("http://")
        return clients.S3Store(
            bucket,
            prefix=prefix or None,
            config=settings,
            credential_provider=partial(_credential, self._keys) if self._keys else None,
            client_options={  # type: ignore[arg-type]
                "allow_http": is_plain,
                # Else a host that has none can't make a client. A role's keys may come by TLS.
                "disable_system_certificates": is_plain and self._keys is not None,
                "connect_timeout": timedelta(seconds=_CONNECT_S),
                "timeout": timedelta(seconds=timeout_s),
            },
            # Enough for a dropped connection or a `SlowDown`. Callers wait out an outage.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=_CONNECT_S)},
        )

    def is_marked(self) -> bool:
        if time.monotonic() >= self._marked_until:
            if not super().is_marked():
                return False
            self._marked_until = time.monotonic() + _MARK_TRUSTED_S
        return True

    def _read(self, key: str, start: int, size_bytes: int | None) -> bytes | None:
        if size_bytes == 0:
            return b"" if self._stat(key) else None
        with self.trying(f"read {key} from"), suppress(FileNotFoundError):
            try:
                if size_bytes is not None:
                    return bytes(self._reader.get_range(key, start=start, length=size_bytes))
                found = self._reader.get(key, options={"range": {"offset": start}} if start else {})
                return bytes(found.bytes())
            except BaseError as error:
                if _status(error) == 416:  # It starts past the end.
                    return b""
                raise
        return None

    def _open(self, key: str) -> IO[bytes] | None:
        listed = self._stat(key)
        return listed and io.BufferedReader(_Ranges(self, listed), _PART_BYTES // 4)

    def _stat(self, key: str) -> Listed | None:
        with self.trying(f"read {key} from"), suppress(FileNotFoundError):
            return _listed(self._reader.head(key))._replace(key=key)
        return None

    def _scan(self, folder: str) -> Iterator[Listed]:
        with self.trying(f"list {folder} in"):
            for page in self._reader.list(folder, chunk_size=1000):
                yield from map(_listed, page)

    def _draft(self, key: str) -> Draft:
        with self.trying(f"write {key} to"):
            return _Draft(self, self._writer, key)

    def _delete(self, keys: Collection[str]) -> None:
        with self.trying("delete from"):
            self._writer.delete(list(keys))

    def sync(self, keys: Iterable[str]) -> None:
        """S3 answers only once it has."""

    @contextmanager
    def trying(self, action: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise self._explained(error, action) from None

    def _explained(self, error: Exception, action: str) -> DSecError:
        """Never in the client's words, since a server's answer may quote a key or a token."""
        text, status = str(error), _status(error)
        code = re.search(r"<Code>(\w{1,64})</Code>", text)
        answer = f"it answered {status or 'with'}{f' {code[1]}' if code else ''}"
        server = re.sub(r"//.*@", "//", self._endpoint or "AWS")
        if status in (401, 403):
            return StorageFailed(
                f"the store {self.location} refuses access: {answer};"
                f" check the credentials, which came from {self._origin_of_keys()}"
            )
        if "NoSuchBucket" in text:
            return self.away(f"there is no such bucket at {server}")
        if status == 507 or (400 <= status < 500 and status not in (404, 408, 409, 429)):
            return StorageFailed(f"can't {action} the store {self.location}: {answer}")
        if status or code:
            return self.away(f"at {server} {answer}")
        cause = next((f" ({words})" for sign, words in _CAUSES if re.search(sign, text)), "")
        return self.away(f"no answer from {server}{cause}")

    def _origin_of_keys(self) -> str:
        return self._keys().origin if self._keys else "the role of the machine or the pod"


class _Draft:
    """One request if it stays under a part's size, and a multipart upload if not."""

    def __init__(self, store: S3Store, client: clients.S3Store, key: str) -> None:
        self._writing = partial(store.trying, f"write {key} to")
        self._file = obstore.open_writer(client, key, buffer_size=_PART_BYTES, max_concurrency=2)

    def write(self, data: bytes) -> None:
        with self._writing():
            self._file.write(data)

    def publish(self) -> None:
        with self._writing():
            self._file.close()

    def close(self) -> None:
        """Closing the client's file would publish it. A lifecycle rule removes any parts."""


class _Ranges(io.RawIOBase):
    """A request for each piece, so that no timeout depends on the object's size or its reader."""

    def __init__(self, store: S3Store, listed: Listed) -> None:
        self._store, self._listed, self._offset = store, listed, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        if not (size_bytes := min(len(view), self._listed.size_bytes - self._offset)):
            return 0
        if not (data := self._store.read(self._listed.key, self._offset, size_bytes)):
            raise StorageFailed(f"{self._listed.key} in the store shrank while it was read")
        view[: len(data)] = data
        self._offset += len(data)
        return len(data)


def _credential(source: KeySource) -> "S3Credential":
    keys = source()
    return {
        "access_key_id": keys.key_id,
        "secret_access_key": keys.secret,
        "token": keys.token,
        # The client asks again five minutes before this.
        "expires_at": datetime.now(UTC) + timedelta(minutes=5) + _KEYS_TRUSTED,
    }


def _status(error: Exception) -> int:
    found = re.search(r"status(?: code)?: (\d{3})", str(error))
    return int(found[1]) if found else 0


def _listed(meta: "ObjectMeta") -> Listed:
    # A listing may have fractions of a second, and the answer about one object never does.
    return Listed(meta["path"], meta["size"], int(meta["last_modified"].timestamp()) * 10**9)
