"""Protobuf's field framing, for the bytes that are kept out of its messages to save copies."""

from collections.abc import Iterator

from attnd._errors import ServerError

# Protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}

_MALFORMED = "the reply is not a protobuf message"


def field_start(number: int, size: int) -> bytes:
    """The tag and length that come before `size` bytes of field `number`."""
    encoded = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, size):
        encoded += bytes(
            value >> shift & 0x7F | 0x80 for shift in range(0, value.bit_length() or 1, 7)
        )
        encoded[-1] &= 0x7F
    return bytes(encoded)


def fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, whole encoding and value, without copying."""
    end = 0
    while end < len(message):
        start = end
        tag, value_start = _read_varint(message, start)
        if tag & 7 == _LENGTH_DELIMITED:
            size, value_start = _read_varint(message, value_start)
            end = value_start + size
        elif tag & 7 == _VARINT:
            _, end = _read_varint(message, value_start)
        elif tag & 7 in _FIXED_BYTES:
            end = value_start + _FIXED_BYTES[tag & 7]
        else:
            raise ServerError(_MALFORMED)
        yield tag >> 3, message[start:end], message[value_start:end]


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for i, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, start + i + 1
    raise ServerError(_MALFORMED)
