"""Byte counts as people write them."""

import re

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def parse_size(size: int | str) -> int:
    """Bytes from a number or from text such as "5GB" (powers of 1000) or "256MiB" (powers of 1024)."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", size.lower())
        if not match:
            raise ValueError(f"{size!r} is not a size; write it like '500MB' or '2GiB'")
        number, unit, binary = match.groups()
        size = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(unit or " "))
    if size < 1:
        raise ValueError(f"a size must be positive, not {size}")
    return int(size)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} PB"
