"""Finds the keys to an S3 store. No message quotes any part of them."""

import configparser
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from dsec.errors import StorageFailed


@dataclass(frozen=True)
class Keys:
    key_id: str = field(repr=False)
    secret: str = field(repr=False)
    token: str | None = field(repr=False)
    # Where they were found, for messages.
    origin: str

    def __post_init__(self) -> None:
        text = self.key_id + self.secret + (self.token or "")
        if not (text.isascii() and text.isprintable()):
            raise StorageFailed("the store's keys have a character that no key has")


KeySource = Callable[[], Keys]


def aws_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


def set_aws_variables(wanted: dict[str, str]) -> None:
    if (present := aws_variables()) != wanted:
        for name in present.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update(wanted)


def usual_keys() -> Keys:
    """From where the AWS tools look: the environment, and then the user's file."""
    key_id, secret = os.getenv("AWS_ACCESS_KEY_ID"), os.getenv("AWS_SECRET_ACCESS_KEY")
    if key_id and secret:
        return Keys(key_id, secret, os.getenv("AWS_SESSION_TOKEN") or None, "the AWS_ variables")
    path = Path(os.getenv("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials").expanduser()
    if os.path.exists(path):
        return keys_in(path)
    raise StorageFailed(
        "the store has no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or"
        " `credentials_file` or `instance_credentials` under [store]"
    )


def keys_in(path: Path) -> Keys:
    """The file is as ~/.aws/credentials."""
    profile = os.getenv("AWS_PROFILE") or "default"
    profiles = configparser.ConfigParser(interpolation=None)
    try:
        if path.stat().st_mode & 0o007:
            raise StorageFailed(f"every user, and so any sandbox, may read {path}; chmod 600 it")
        profiles.read_string(path.read_text("utf-8-sig"))
        section = profiles[profile]
        token = section.get("aws_session_token") or None
        return Keys(
            section["aws_access_key_id"],
            section["aws_secret_access_key"],
            token,
            f"[{profile}] in {path}",
        )
    except OSError as error:
        raise StorageFailed(f"can't read the store's keys from {path}: {error.strerror}") from None
    except (configparser.Error, KeyError, UnicodeError):
        raise StorageFailed(
            f"{path} must have a line [{profile}], and under it `aws_access_key_id = ...` and"
            " `aws_secret_access_key = ...`"
        ) from None
