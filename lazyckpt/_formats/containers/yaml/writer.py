"""Plain values as YAML that reads the same under versions 1.1 and 1.2."""

import functools
import io
import re
from typing import Any

from lazyckpt._errors import require

_MAY_BE_A_NUMBER = re.compile(r"[-+]?\.?[0-9][0-9a-fA-FxXo_+.-]*\Z")


class Yaml:
    """Writes event by event. `yaml.dump` first builds a graph of the whole, at some 200 bytes for each value."""

    def __init__(self) -> None:
        self._yaml = yaml = require("yaml", "yaml")
        kind: Any = type("Dumper", (getattr(yaml, "CSafeDumper", yaml.SafeDumper),), {})
        kind.add_implicit_resolver("!number", _MAY_BE_A_NUMBER, list("-+.0123456789"))  # which gets it quoted
        self._kind = kind

    def dump(self, document: Any) -> bytes:
        yaml, out = self._yaml, io.BytesIO()
        dumper = self._kind(out, encoding="utf-8", allow_unicode=True, width=1 << 20)

        def scalar(value: Any) -> Any:
            node = dumper.represent_data(value)
            read_as = [dumper.resolve(yaml.ScalarNode, node.value, (plain, not plain)) for plain in (True, False)]
            return yaml.ScalarEvent(None, node.tag, tuple(tag == node.tag for tag in read_as), node.value)

        common = functools.lru_cache(1024, typed=True)(scalar)

        def write(value: Any) -> None:
            if not isinstance(value, dict | list):
                dumper.emit(scalar(value) if isinstance(value, float) else common(value))  # since 0.0 == -0.0
                return
            is_map = isinstance(value, dict)
            items = [part for pair in value.items() for part in pair] if isinstance(value, dict) else value
            on_one_line = not any(isinstance(item, dict | list) for item in items)
            start = yaml.MappingStartEvent if is_map else yaml.SequenceStartEvent
            dumper.emit(start(None, None, True, flow_style=on_one_line))
            for item in items:
                write(item)
            dumper.emit(yaml.MappingEndEvent() if is_map else yaml.SequenceEndEvent())

        dumper.open()
        dumper.emit(yaml.DocumentStartEvent())
        write(document)
        dumper.emit(yaml.DocumentEndEvent())
        dumper.close()
        return out.getvalue()
