"""Protobuf's text format, written without the schema, so that Triton's client is no dependency of trtc."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Mapping

# A dict is a message, a list a repeated field, and None a field that is left out.
Message = Mapping[str, Any]
_PLAIN = frozenset(range(0x20, 0x7F)) - set(b'"\\')  # other bytes are escaped


class Enum(str):
    """The name of an enum's value, which is written without quotes."""


def to_text(message: Message) -> str:
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Message) -> Iterator[str]:
    for field, value in message.items():
        items = [] if value is None else value if isinstance(value, list) else [value]
        if items and isinstance(items[0], Mapping):
            for item in items:
                inner = [f"  {line}" for line in _lines(item)]
                yield from [f"{field} {{", *inner, "}"] if inner else [f"{field} {{ }}"]
        elif items:
            text = ", ".join(map(_scalar, items))
            yield f"{field}: [{text}]" if isinstance(value, list) else f"{field}: {text}"


def _scalar(value: object) -> str:
    if isinstance(value, str) and not isinstance(value, Enum):
        return '"' + "".join(chr(each) if each in _PLAIN else f"\\{each:03o}" for each in value.encode()) + '"'
    return str(value).lower() if isinstance(value, bool) else str(value)
