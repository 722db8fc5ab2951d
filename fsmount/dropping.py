"""What a snapshot leaves out, as globs from the root. A folder that matches takes all below it."""

import glob
import posixpath
from typing import NamedTuple

from dsec.fsmount.skeleton import NETWORK_FILES
from dsec.stacks import Packing

PLATFORM = "the platform's"

_HOMES = ("root", "home/*")
_HISTORIES = ".*_history .history .lesshst .viminfo .local/share/fish/fish_history"
_CREDENTIALS = """.netrc .git-credentials .pypirc .npmrc .ssh/id_* .aws/credentials .aws/sso .azure
    .config/gcloud .config/gh/hosts.yml .config/git/credentials .docker/config.json .kube/config
    .cargo/credentials .cargo/credentials.toml .gnupg/private-keys-v1.d .cache/huggingface/token
    .cache/huggingface/stored_tokens"""
_TEMPORARY = "tmp/* tmp/.* var/tmp/* var/tmp/.*"


class Rule(NamedTuple):
    glob: str
    reason: str


def rules_for(packing: Packing, etc: str, workdir: str, home: str) -> list[Rule]:
    """The first that matches gives the reason. `etc` is where /etc leads."""
    rules = [Rule(_below(etc, name), PLATFORM) for name in NETWORK_FILES]
    for pattern in packing.exclude:
        start = workdir if "/" in pattern.rstrip("/") and not pattern.startswith("/") else "/"
        anywhere = "" if "/" in pattern.rstrip("/") else "**/"
        rules += [Rule(_below(start, anywhere + pattern), "excluded")] if pattern.strip("/") else []
    if not packing.keep_all:
        homes = dict.fromkeys([*_HOMES, _below(home, "")])
        for reason, names in (("shell history", _HISTORIES), ("credentials", _CREDENTIALS)):
            rules += [Rule(f"{h}/{n}".lstrip("/"), reason) for h in homes for n in names.split()]
        rules += [Rule(pattern, "temporary") for pattern in _TEMPORARY.split()]
    return rules


def _below(folder: str, pattern: str) -> str:
    return posixpath.normpath(f"/{glob.escape(folder)}/{pattern}").lstrip("/")
