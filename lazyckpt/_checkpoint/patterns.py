"""Choosing names by pattern."""

import difflib
import re
from collections.abc import Collection, Iterable

Pattern = str | re.Pattern[str]

_TOKEN = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}|\[(!?)([^][]+)\]|.", re.DOTALL)
_MAX_RANGE = 100_000


def matching(pattern: Pattern, names: Collection[str]) -> set[str]:
    if isinstance(pattern, re.Pattern):
        return set(filter(pattern.search, names))
    if not isinstance(pattern, str):
        raise TypeError(f"a pattern is text or a compiled regular expression, not {type(pattern).__name__}")
    if pattern in names:  # a name may hold any character, and always selects itself
        return {pattern}
    try:
        return set(filter(re.compile(_translate(pattern), re.DOTALL).fullmatch, names))
    except re.error as error:
        raise ValueError(f"the pattern {pattern!r} is not valid: {error.msg}") from None


def _translate(pattern: str) -> str:
    return "".join(map(_translate_token, _TOKEN.finditer(re.sub(r"\*+", "*", pattern))))


def _translate_token(token: re.Match[str]) -> str:
    first, last, choices, negated, characters = token.groups()
    if first is not None:
        low, high = sorted((int(first), int(last)))
        if high - low >= _MAX_RANGE:
            raise ValueError(f"the range {token[0]} has over {_MAX_RANGE:,} numbers; use * instead")
        width = len(first) if first.startswith("0") else 0
        # Whole numbers only: `layers.{0..1}*` must not take layer 10.
        return rf"(?<!\d)(?:{'|'.join(str(n).zfill(width) for n in range(low, high + 1))})(?!\d)"
    if choices is not None:
        return f"(?:{'|'.join(map(_translate, choices.split(',')))})"
    if characters is not None:
        members = re.escape(characters).replace(r"\-", "-")
        return f"(?:[{'^' if negated else ''}{members}]|{re.escape(token[0])})"
    return {"*": ".*", "?": "."}.get(token[0]) or re.escape(token[0])


class UnknownName(KeyError):
    """A `KeyError` that suggests the nearest names. Finding them is slow, so that waits until the message is shown."""

    def __init__(self, key: object, problem: str = "", names: Iterable[str] = ()) -> None:
        super().__init__(key)
        self._problem = problem
        self._names = names

    def __str__(self) -> str:
        nearest = _nearest(str(self.args[0]), list(self._names))
        return self._problem + (f"; the nearest names are {', '.join(map(repr, nearest))}" if nearest else "")

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return UnknownName, (self.args[0], str(self))


def _nearest(wanted: str, names: list[str]) -> list[str]:
    core = wanted.strip("*")
    holding = [name for name in names if core and core in name][:3]
    words = set(re.split(r"[./]", core))
    likely = sorted(names[:200_000], key=lambda name: -len(words.intersection(re.split(r"[./]", name))))[:500]
    return holding or difflib.get_close_matches(core[:300], [name[:300] for name in likely], 3, 0.0)
