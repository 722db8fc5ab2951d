"""Turns a route's request into HTTP, and the answer into its reply or its error."""

import os
from typing import NamedTuple, cast
from urllib.parse import urlencode

import msgspec

from dsec.api import (
    CREATE,
    GC,
    IDEMPOTENCY_HEADER,
    SNAPSHOT,
    SUBMIT,
    ErrorReply,
    Reply,
    Request,
    Route,
)
from dsec.errors import DSecError, InvalidRequest, LimitExceeded, Unavailable, from_code
from dsec.units import KIB, format_size
from libdsec.transport.endpoint import Endpoint

CONNECT_TIMEOUT_S = 10
# How long a daemon may be silent, beyond the wait that the request asks for.
SILENCE_TIMEOUT_S = 120
# A snapshot or a sweep is answered when it is done, however large it is.
_UNHURRIED_TIMEOUT_S = 24 * 3600
# Each row of a submission may name an image, about which the controller has to ask a registry.
_SLOWEST_PINNING_BYTES_PER_S = 200
# Just under the longest request line that the daemons read.
_MAX_TARGET_BYTES = 255 * KIB
# What a proxy answers while the daemon behind it is away.
_GATEWAY_STATUSES = (502, 503, 504)


class HttpRequest(NamedTuple):
    """Encoded once, so that every try carries the same idempotency key."""

    method: str
    target: str
    headers: dict[str, str]
    body: bytes | None
    timeout_s: float


def encode_request(
    endpoint: Endpoint, route: Route[Request, Reply], request: Request
) -> HttpRequest:
    headers = {"Authorization": f"Bearer {endpoint.token}"} if endpoint.token else {}
    in_path = {
        name: getattr(request, name)
        for name in request.__struct_fields__
        if f"{{{name}}}" in route.path
    }
    target = endpoint.path_prefix + route.path.format_map(in_path)
    body = None
    try:
        if route.method == "POST":
            body = msgspec.json.encode(request)
            headers["Content-Type"] = "application/json"
            headers["Content-Length"] = str(len(body))
            headers[IDEMPOTENCY_HEADER] = os.urandom(16).hex()
        else:
            query = {
                name: value
                for name, value in msgspec.to_builtins(request).items()
                if name not in in_path and value is not None
            }
            target += f"?{urlencode(query, doseq=True)}" if query else ""
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 30]
        raise InvalidRequest(f"{near!r} is not valid UTF-8") from None
    if len(target) > _MAX_TARGET_BYTES:
        raise LimitExceeded(
            f"the filter is longer than {format_size(_MAX_TARGET_BYTES)};"
            " write ids as ranges, such as 12_[0-999]"
        )
    timeout_s = getattr(request, "wait_s", 0) + SILENCE_TIMEOUT_S
    if route in (SUBMIT, CREATE):
        timeout_s += len(body or b"") / _SLOWEST_PINNING_BYTES_PER_S
    elif route in (SNAPSHOT, GC):
        timeout_s = _UNHURRIED_TIMEOUT_S
    return HttpRequest(route.method, target, headers, body, timeout_s)


def decode_reply(
    endpoint: Endpoint, route: Route[Request, Reply], status: int, body: bytes
) -> Reply:
    try:
        if status != 200:
            refusal = msgspec.json.decode(body, type=ErrorReply)
            raise from_code(refusal.code, refusal.message)
        if route.reply is bytes:
            return cast(Reply, body)
        return msgspec.json.decode(body, type=route.reply)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        kind = Unavailable if status in _GATEWAY_STATUSES else DSecError
        cause = error if status == 200 else f"HTTP {status}"
        raise kind(f"{endpoint.url} did not answer as a DSec daemon does ({cause})") from None
