"""An HTTP request to a server inside a sandbox, and its response."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode

from multidict import CIMultiDict

from dsec import calls
from dsec.errors import InvalidRequest
from libdsec import checks

_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CHARSET = re.compile(r"charset=\"?([\w-]+)", re.ASCII | re.IGNORECASE)
# What a caller has quoted already stays as it is.
_SAFE_IN_TARGET = "/?&=%:@!$'()*+,;[]"


@dataclass(frozen=True, kw_only=True)
class HttpResponse:
    """Any status is a response, and a redirect is not followed."""

    status: int
    # Names are matched in any case. `getall` gives the values of one that repeats.
    headers: CIMultiDict[str]
    body: bytes = field(repr=False)

    @property
    def text(self) -> str:
        """The body in the charset that it names, else UTF-8. Bad bytes are replaced."""
        named = _CHARSET.search(self.headers.get("Content-Type", ""))
        try:
            return self.body.decode(named[1] if named else "utf-8", errors="replace")
        except (LookupError, ValueError):
            return self.body.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.body)


def response_from(response: calls.HttpResponse) -> HttpResponse:
    headers = CIMultiDict(response.headers)
    return HttpResponse(status=response.status, headers=headers, body=response.body)


def request_target(path: str, params: Mapping[str, object] | None) -> str:
    if not checks.text("path", path).startswith("/"):
        raise InvalidRequest(f"path must start with /, not {path!r}")
    target = quote(path, safe=_SAFE_IN_TARGET)
    if params:
        target += ("&" if "?" in target else "?") + urlencode(params, doseq=True)
    return target


def request_method(method: str) -> str:
    if not _TOKEN.fullmatch(checks.text("method", method)):
        raise InvalidRequest(f"{method!r} is not an HTTP method")
    return method.upper()


def request_content(
    headers: Mapping[str, str] | None, body: checks.Data | None, json_value: object
) -> tuple[tuple[tuple[str, str], ...], bytes]:
    given = checks.pairs("headers", headers or {})
    for name, value in given.items():
        if not _TOKEN.fullmatch(name) or "\r" in value or "\n" in value:
            raise InvalidRequest(f"{name!r}: {value!r} is not an HTTP header")
    if json_value is not None:
        if body is not None:
            raise InvalidRequest("give body or json, not both")
        body = json.dumps(json_value)
        if "content-type" not in map(str.lower, given):
            given["Content-Type"] = "application/json"
    return tuple(given.items()), checks.data("body", b"" if body is None else body)
