"""Checks every request that DSec sends to Firecracker against Firecracker's own API description.

Usage: python scripts/check_firecracker.py FILE

FILE is firecracker_spec-VERSION.yaml from a release, or src/firecracker/swagger/firecracker.yaml.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import yaml

from dsec.backends.vm import firecracker
from dsec.backends.vm.firecracker import Request
from dsec.backends.vm.shape import Drive, Shape
from dsec.qos.limits import Allowance
from dsec.units import GIB


def every_request() -> list[Request]:
    shape = Shape(
        monitor="firecracker",
        accel="kvm",
        allowance=Allowance(cpu_millis=2000, memory_bytes=GIB, processes=64),
        drives=tuple(Drive(layer="", size_bytes=GIB, is_mapped=way) for way in (True, False)),
    )
    steering = [firecracker.HALT, firecracker.SAVE, firecracker.RESUME, firecracker.RESTORE]
    return [*firecracker.boot_requests(shape), *steering]


def complaints(description: Any, request: Request) -> Iterator[str]:
    # Firecracker refuses a field that it does not know, though its description does not say so.
    known = {
        name: {**schema, "additionalProperties": False} if "properties" in schema else schema
        for name, schema in description["definitions"].items()
    }
    for pattern, methods in description["paths"].items():
        is_its_path = re.fullmatch(re.sub(r"\{\w+\}", r"\\w+", pattern), request.path)
        if is_its_path and (operation := methods.get(request.method.lower())):
            (body,) = (each["schema"] for each in operation["parameters"] if each["in"] == "body")
            validator = jsonschema.Draft4Validator({**body, "definitions": known})
            yield from (error.message for error in validator.iter_errors(request.body))
            return
    yield "there is no such operation"


def main(path: str) -> int:
    description, requests = yaml.safe_load(Path(path).read_text()), every_request()
    found = [
        f"{r.method} {r.path}: {text}" for r in requests for text in complaints(description, r)
    ]
    version = description["info"]["version"]
    print("\n".join(found) or f"All {len(requests)} requests fit Firecracker {version}.")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
