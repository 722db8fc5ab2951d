"""Sizes and durations, read and written as Slurm does."""

import math
import re

from dsec.errors import InvalidRequest

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40

_SIZE_UNITS = {"T": TIB, "G": GIB, "M": MIB, "K": KIB}
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(?:I?B)?)?", re.ASCII)
_TIME_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SUFFIXED_TIME = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", re.ASCII)
_SLURM_TIME = re.compile(r"(?:(\d{1,5})-)?(\d{1,9}(?::\d{1,9}){0,2})", re.ASCII)


def parse_size(text: str) -> int:
    """Bytes in `512M` or `1.5G`. A bare number is MiB."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise InvalidRequest(f"{text!r} is not a size; write it like 512M or 4G")
    return math.ceil(float(match[1]) * _SIZE_UNITS[match[2] or "M"])


def format_size(size_bytes: int) -> str:
    for suffix, unit in _SIZE_UNITS.items():
        if size_bytes >= unit:
            return f"{size_bytes / unit:.1f}".removesuffix(".0") + suffix
    return f"{size_bytes}B"


def parse_time_limit(text: str) -> int:
    """Seconds in `10` (minutes), `1:30`, `1:00:00`, `2-12` or `10s`. Zero means no limit."""
    clean = text.strip().lower()
    if clean in ("unlimited", "infinite", "-1"):
        return 0
    if match := _SUFFIXED_TIME.fullmatch(clean):
        return math.ceil(float(match[1]) * _TIME_UNITS[match[2]])
    if match := _SLURM_TIME.fullmatch(clean):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        return int(match[1] or 0) * 86400 + sum(p * u for p, u in zip(parts, units, strict=False))
    raise InvalidRequest(
        f"{text!r} is not a time limit; write minutes, MM:SS, HH:MM:SS, D-HH:MM:SS or 10s"
    )


def format_duration(seconds: float) -> str:
    """`0:05`, `1:02:03` or `2-01:02:03`, as squeue prints them."""
    minutes, secs = divmod(max(int(seconds), 0), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}-{hours:02}:{minutes:02}:{secs:02}"
    return f"{hours}:{minutes:02}:{secs:02}" if hours else f"{minutes}:{secs:02}"
