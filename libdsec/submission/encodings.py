"""Makes a file as Windows saves it into the bytes of a clean one."""

import codecs

from dsec.errors import InvalidRequest

# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def to_utf8(data: bytes, name: str) -> bytes:
    """Recode UTF-16 and UTF-32, and drop a byte order mark. Other bytes stay as they are."""
    if encoding := _wide_encoding(data):
        try:
            data = data.decode(encoding).encode()
        except UnicodeDecodeError as error:
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise InvalidRequest(
                f"{name} line {line}: not valid {encoding.upper()} ({error.reason})"
            ) from None
    return data.removeprefix(codecs.BOM_UTF8)


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in ASCII text as a zero in every other byte.
    match [byte == 0 for byte in data[:4]]:
        case [False, True, False, True]:
            return "utf-16-le"
        case [True, False, True, False]:
            return "utf-16-be"
    return None
