"""Text from outside: reading it from a saved file, and showing it safely."""

from __future__ import annotations

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),  # it starts with UTF-16's mark, so it comes first
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def printable(value: object) -> str:
    """The value as text, with control characters spelt out, so that it steers nothing."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def decode_saved(data: bytes) -> str:
    """A saved file's text, in whichever encoding an editor or a shell chose."""
    return _decode(data).lstrip("\ufeff")


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    even, odd = data[0:64:2], data[1:64:2]
    for low, high, encoding in ((even, odd, "utf-16-le"), (odd, even, "utf-16-be")):
        if all(low) and high.count(0) > len(high) / 2:
            return data.decode(encoding, "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        # Windows saves process names in its own code page.
        return data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")
