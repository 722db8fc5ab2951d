import base64
import json
import os

import pytest

from dsec.errors import InvalidRequest
from dsec.registry.credentials import find_credentials
from dsec.registry.reference import parse_reference
from dsec.stacks import Credentials

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("python", "docker.io/library/python:latest"),
        ("docker://python:3.12", "docker.io/library/python:3.12"),
        ("index.docker.io/swebench/a__b-1_c", "docker.io/swebench/a__b-1_c:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("localhost:5000", "docker.io/library/localhost:5000"),
        ("[::1]:5000/a/b/c:V1", "[::1]:5000/a/b/c:V1"),
        (f"ghcr.io/a@{DIGEST}", f"ghcr.io/a@{DIGEST}"),
        (f"ghcr.io/a:1@{DIGEST}", f"ghcr.io/a:1@{DIGEST}"),
    ],
)
def test_a_reference_is_completed_as_docker_does(text, whole):
    assert str(parse_reference(text)) == whole


@pytest.mark.parametrize(
    "text", ["", "Python", "a:", "a:-b", "a//b", "a/../b", "a@md5:1", "a b", "h:99999/a", "a\n"]
)
def test_what_is_no_reference_is_refused(text):
    with pytest.raises(InvalidRequest, match="is not an image reference"):
        parse_reference(text)


@pytest.fixture
def logins(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("REGISTRY_AUTH_FILE", raising=False)
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    return tmp_path / "config.json"


def test_logins_come_from_dockers_file(logins):
    assert find_credentials("docker.io") is None
    auths = {
        "https://index.docker.io/v1/": {"auth": base64.b64encode(b"ada:a:b").decode()},
        "example.test": {"identitytoken": "t"},
    }
    logins.write_text(json.dumps({"auths": auths, "credsStore": "not-here"}), "utf-8-sig")
    assert find_credentials("docker.io") == Credentials(username="ada", password="a:b")
    assert find_credentials("example.test") == Credentials(identity_token="t")
    assert find_credentials("example.test:5000") is None
    logins.write_text("{")
    with pytest.raises(InvalidRequest, match=r"config\.json"):
        find_credentials("docker.io")


def test_logins_come_from_a_helper(logins):
    helper = logins.with_name("docker-credential-mine")
    helper.write_text('#!/bin/sh\necho "{\\"Username\\": \\"u\\", \\"Secret\\": \\"$(cat)\\"}"')
    helper.chmod(0o755)
    logins.write_text(json.dumps({"credHelpers": {"a.test": "mine", "b.test": "not-here"}}))
    assert find_credentials("a.test") == Credentials(username="u", password="a.test")
    with pytest.raises(InvalidRequest, match="docker-credential-not-here gave no login"):
        find_credentials("b.test")
