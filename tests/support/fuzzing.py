"""Hooks for schemathesis, which loads this file in its own process."""

import hashlib
from itertools import count
from random import Random

import schemathesis

_UPLOAD = bytes(10240)
_DIGEST = f"sha256:{hashlib.sha256(_UPLOAD).hexdigest()}"
# What the cluster really has, so that requests get past "not found".
_KNOWN = {
    "job_id": [1, 2, 3],
    "index": [0, 1],
    "ids": [["1"], ["2_1", "3"]],
    "project": ["default", "lab"],
    "build_id": [1],
    "schedule_id": [1, 2],
    "users": [["ana"], ["ana", "root"]],
    "source": [
        {"type": "FromFolder", "upload": _DIGEST},
        {"type": "FromArchive", "upload": _DIGEST},
    ],
    "digest": [_DIGEST],
    "to": ["lab"],
    "name": ["tools", "host"],
    "nodes": [["node1"]],
    "cursor": [""],
    "cron": ["@daily"],
    "time_zone": ["UTC"],
}
_calls = count()


@schemathesis.hook
def before_call(context, case, kwargs):
    turn, use_known = divmod(next(_calls), 2)
    if use_known and isinstance(case.body, dict):
        _thin_out(case.body, Random(turn))
    if use_known and case.method == "PUT":
        case.body = _UPLOAD
    for fields in (case.path_parameters, case.query, case.body):
        if not isinstance(fields, dict):
            continue
        for name in fields.keys() & _KNOWN if use_known else ():
            fields[name] = _KNOWN[name][turn % len(_KNOWN[name])]
        if _is_long_wait(fields.get("wait_s")):
            fields["wait_s"] = 0.01


def _thin_out(body, random):
    """One of forty random settings is nearly always refused, and hides what the rest would do."""
    body = body["submission"] if isinstance(body.get("submission"), dict) else body
    specs = body["specs"] if isinstance(body.get("specs"), list) else [body.get("spec")]
    for spec in (each for each in specs if isinstance(each, dict)):
        optional = sorted(spec.keys() - {"name", "script"})
        for name in random.sample(optional, max(len(optional) - 2, 0)):
            del spec[name]
        spec.setdefault("image", "host")
        if "spec" in body and random.random() < 0.8:
            body.update(rows=[], test_only=False)
        elif "specs" in body:
            body["sandboxes"] = [{"spec": number} for number in range(len(specs))]


def _is_long_wait(value):
    try:
        return 0.01 < float(value) <= 30
    except (TypeError, ValueError, OverflowError):
        return False
