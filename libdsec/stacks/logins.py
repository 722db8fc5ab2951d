"""The caller's Docker logins for just those registries that some images may come from."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from dsec.errors import InvalidRequest
from dsec.registry.credentials import find_credentials
from dsec.registry.reference import parse_reference
from dsec.spec import HOST_IMAGE
from dsec.stacks import Credentials


def registries_of(images: Iterable[str | None]) -> set[str]:
    """Only the controller knows which of them are names, and so need no registry."""
    registries = set()
    for image in set(images):
        if image and image != HOST_IMAGE:
            with suppress(InvalidRequest):
                registries.add(parse_reference(image).registry)
    return registries


def find_logins(registries: Iterable[str], warn: Callable[[str], None]) -> dict[str, Credentials]:
    """Logins that can't be read are only a warning: names and public images need none."""
    logins = {}
    for registry in registries:
        try:
            if found := find_credentials(registry):
                logins[registry] = found
        except InvalidRequest as error:
            warn(str(error))
    return logins
