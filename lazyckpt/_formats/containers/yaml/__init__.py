"""YAML 1.2 as plain values, built from libyaml's events so that nothing in the text can expand or run."""

import re
from collections.abc import Container
from typing import Any

from lazyckpt._base.errors import FormatError, require
from lazyckpt._base.limits import Limits, enforce
from lazyckpt._formats.text import decode_text

_WORDS: dict[str, Any] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
    **dict.fromkeys([".nan", ".NaN", ".NAN"], float("nan")),
    **{f"{sign}.{word}": float(f"{sign}inf") for sign in ("", "+", "-") for word in ("inf", "Inf", "INF")},
}
_NUMBER = re.compile(r"([-+]?[0-9]{1,300})|[-+]?(?:\.[0-9]++|[0-9]++(?:\.[0-9]*+)?)(?:[eE][-+]?[0-9]++)?")
_NO_KEY = object()


def decode_yaml(data: bytes, limits: Limits, what: str, as_text: Container[str] = ()) -> Any:
    """The one document in `data`. Keys are text, and so is every scalar below a top-level key in `as_text`."""
    yaml = require("yaml", "yaml")
    try:
        parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)(decode_text(data))
        return _build(yaml, parser.get_event, limits, as_text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{error.problem} in line {mark.line + 1}" if mark else str(error).partition("\n")[0]
        raise FormatError(f"not a valid {what}: {cause}") from None
    except UnicodeError:
        raise FormatError(f"not a valid {what}: it escapes something that is not text") from None


def _build(yaml: Any, next_event: Any, limits: Limits, as_text: Container[str]) -> Any:
    documents: list[Any] = []
    node: Any = documents
    parents: list[Any] = []
    key: Any = _NO_KEY
    verbatim = False
    scalar, opening = yaml.ScalarEvent, {yaml.MappingStartEvent: dict, yaml.SequenceStartEvent: list}
    while (kind := type(event := next_event())) is not yaml.StreamEndEvent:
        if kind is scalar:
            value = event.value
            if key is _NO_KEY and type(node) is dict:
                if value in node:
                    raise FormatError(f"the key {value[:80]!r} is repeated in line {event.start_mark.line + 1}")
                key = value
                if len(parents) == 1:
                    verbatim = key in as_text
                continue
            if not verbatim and not event.style and event.tag != "tag:yaml.org,2002:str":
                value = _resolve(value)
        elif kind in opening:
            value = opening[kind]()
        elif kind is yaml.AliasEvent:
            raise FormatError(f"line {event.start_mark.line + 1} has a YAML alias; write the value out")
        else:
            if kind in (yaml.MappingEndEvent, yaml.SequenceEndEvent):
                node = parents.pop()
            continue
        if type(node) is list:
            node.append(value)
        elif key is _NO_KEY:
            raise FormatError(f"line {event.start_mark.line + 1} has a list or a mapping for a key")
        else:
            node[key], key = value, _NO_KEY
        if kind is not scalar:
            parents.append(node)
            node = value
            enforce(limits, "max_depth", len(parents), "the depth of nesting")
    documents = [document for document in documents if document is not None]
    if len(documents) != 1:
        raise FormatError(f"the YAML has {len(documents)} documents, and should have one")
    return documents[0]


def _resolve(text: str) -> Any:
    """By the core schema, in which `yes` is text. So is `0x00`, which in a manifest spells bytes."""
    if number := _NUMBER.fullmatch(text):
        return int(text) if number[1] else float(text)
    return _WORDS.get(text, text)
