"""The caller's logins to registries, from where `docker login` and `podman login` keep them."""

import base64
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from dsec.errors import InvalidRequest
from dsec.registry.reference import DOCKER_HUB, registry_name
from dsec.stacks import Credentials

_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
# A helper may ask the user to unlock a keyring.
_HELPER_TIMEOUT_S = 60


class _Login(Struct):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _Logins(Struct, rename="camel"):
    auths: dict[str, _Login] | None = None
    creds_store: str = ""
    cred_helpers: dict[str, str] | None = None


class _HelperAnswer(Struct, rename="pascal"):
    username: str = ""
    secret: str = ""


def find_credentials(registry: str) -> Credentials | None:
    """For `Reference.registry`. It blocks, as it may run a credential helper."""
    for path in _files():
        try:
            text = path.read_text("utf-8-sig").strip()
            if found := _look_up(msgspec.json.decode(text or "{}", type=_Logins), registry):
                return found
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise InvalidRequest(f"can't read the logins in {path}: {error}") from None
    return None


def _files() -> Iterator[Path]:
    if chosen := os.environ.get("REGISTRY_AUTH_FILE"):
        yield Path(chosen)
    yield Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"), "config.json")
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        yield Path(runtime, "containers/auth.json")


def _look_up(logins: _Logins, registry: str) -> Credentials | None:
    helpers = {registry_name(key): helper for key, helper in (logins.cred_helpers or {}).items()}
    helper = helpers.get(registry, logins.creds_store)
    if helper and (found := _ask_helper(helper, registry, required=registry in helpers)):
        return found
    for key, login in (logins.auths or {}).items():
        if registry_name(key) == registry and login != _Login():
            username, password = login.username, login.password
            if login.auth:
                username, _, password = base64.b64decode(login.auth).decode().partition(":")
            return Credentials(
                username=username, password=password, identity_token=login.identitytoken
            )
    return None


def _ask_helper(helper: str, registry: str, required: bool) -> Credentials | None:
    """A broken default helper, as in a file copied from a laptop, leaves public images usable."""
    program = f"docker-credential-{helper}"
    server = _DOCKER_HUB_KEY if registry == DOCKER_HUB else registry
    try:
        done = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        problem = str(error)
    else:
        if done.returncode == 0:
            answer = msgspec.json.decode(done.stdout, type=_HelperAnswer)
            if answer.username == "<token>":
                return Credentials(identity_token=answer.secret)
            login = Credentials(username=answer.username, password=answer.secret)
            return login if answer.secret else None
        problem = (done.stdout + done.stderr).decode(errors="replace").strip()
    if required and "credentials not found" not in problem:
        raise InvalidRequest(f"{program} gave no login for {registry}: {problem}")
    return None
