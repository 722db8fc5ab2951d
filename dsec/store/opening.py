"""Opens the store that a cluster's settings name."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

from dsec.config import StoreConfig, load_config
from dsec.errors import Unsupported
from dsec.home import Home
from dsec.store.credentials import keys_in, usual_keys
from dsec.store.folder import FolderStore
from dsec.store.interface import Store


def open_store(home: Home, config: StoreConfig | None = None) -> Store:
    """It asks the store nothing, so it works while that is away. Threads may share the result."""
    config = config or load_config(home.config).store
    if not config.is_s3:
        return FolderStore(_path(home, config.location))
    if not find_spec("obstore"):
        raise Unsupported("a store in S3 needs an extra; in DSec's clone, run pip install '.[s3]'")
    from dsec.store.s3 import S3Store

    if config.credentials_file:
        return S3Store(config, partial(keys_in, _path(home, config.credentials_file)))
    return S3Store(config, None if config.instance_credentials else usual_keys)


def _path(home: Home, text: str) -> Path:
    return home.path / Path(text).expanduser()
