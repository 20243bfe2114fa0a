"""Sizes as Docker spells them: binary units of any case, and a bare number for bytes."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(?:i?b)?|b)?", re.IGNORECASE | re.ASCII)
_UNITS = {"t": 1 << 40, "g": 1 << 30, "m": 1 << 20, "k": 1 << 10}


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(
            f"{text!r} is not a size; write it as Docker does, such as 64k, 512m or 1.5g"
        )
    return int(float(match[1]) * _UNITS.get((match[2] or "").lower(), 1))


def format_size(size: int) -> str:
    """Exact, so that it can go back to Docker."""
    for name, unit in _UNITS.items():
        if size and size % unit == 0:
            return f"{size // unit}{name}"
    return str(size)
