"""Archives that clients send, kept under their digests for nodes to build from. Calls block."""

import hashlib
from contextlib import closing
from typing import IO

from dsec.errors import InvalidRequest
from dsec.store.claims import claim
from dsec.store.interface import Store
from dsec.store.keys import UPLOADS, content_key
from dsec.units import MIB


def upload_key(digest: str) -> str:
    return content_key(UPLOADS, digest)


class Upload:
    """Call `write` for each piece, then `commit`, and in any case `close`."""

    def __init__(self, store: Store, digest: str) -> None:
        self._store = store
        self._digest = digest
        self._hash = hashlib.sha256()
        self._draft = store.draft(upload_key(digest))

    def write(self, piece: bytes) -> None:
        self._hash.update(piece)
        self._draft.write(piece)

    def commit(self) -> None:
        """On return the upload is on disk. One that does not match its digest is refused."""
        if (actual := f"sha256:{self._hash.hexdigest()}") != self._digest:
            raise InvalidRequest(f"the upload has the digest {actual}, not {self._digest}")
        # A sweep may be about to delete an earlier copy.
        claim(self._store, [upload_key(self._digest)])
        self._draft.publish()
        self._store.sync([upload_key(self._digest)])

    def close(self) -> None:
        self._draft.close()


def put_upload(store: Store, file: IO[bytes]) -> str:
    """Keep a whole file, which must be able to seek, and return its digest."""
    file.seek(0)
    checksum = hashlib.sha256()
    while piece := file.read(MIB):
        checksum.update(piece)
    digest = f"sha256:{checksum.hexdigest()}"
    file.seek(0)
    with closing(Upload(store, digest)) as upload:
        while piece := file.read(MIB):
            upload.write(piece)
        upload.commit()
    return digest
