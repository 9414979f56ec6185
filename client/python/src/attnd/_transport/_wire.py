"""Any operation's request and reply as gRPC messages, whole or in chunks.

Protobuf would copy a tensor's bytes twice each way. So it handles only the headers, and the `data`
fields are framed here: one copy into the message that grpcio takes, one out of the one it gives.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from attnd import _errors
from attnd._errors import ServerError
from attnd._tensors._arrays import Array
from attnd._tensors._payload import WIRE_DTYPES, WireTensor
from attnd.v1 import attnd_pb2, tensor_pb2

# Protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}

_MALFORMED = "the reply is not a protobuf message"
_CHUNK_BYTES = 1 << 20
NUMPY_DTYPES = {wire: dtype.newbyteorder("<") for dtype, wire in WIRE_DTYPES.items()}


@dataclass(frozen=True)
class Request:
    # The operation's member of Call and Result.
    operation: str
    # The operation's request message, with no `data` set.
    header: Any
    # By field name: a tensor, or all those of a mask list.
    payload: dict[str, list[WireTensor]]
    # The size of the reply's tensors, or the most that it can be.
    reply_bytes: int

    @cached_property
    def size(self) -> int:
        """For a request that is complete."""
        tensors = (tensor for field in self.payload.values() for tensor in field)
        return int(self.header.ByteSize()) + sum(tensor.wire_bytes for tensor in tensors)

    def fields(self) -> Iterator[tuple[Any, Iterator[memoryview]]]:
        """Each payload field's descriptor and bytes, in the order of their numbers."""
        for field, _ in self.header.ListFields():
            if (tensors := self.payload.get(field.name)) is not None:
                yield field, (buffer for tensor in tensors for buffer in tensor.buffers())


@dataclass
class Reply:
    header: Any
    # Writable, and owned by nobody else.
    tensors: dict[str, Array]
    request_id: str = ""


@dataclass(frozen=True)
class Prepared:
    """A request, and what makes the caller's result of its reply."""

    request: Request
    finish: Callable[[Reply], Any]


def request(
    operation: str, header: Any, tensors: Mapping[str, WireTensor | None], reply_bytes: int
) -> Request:
    """Describes in `header` those of `tensors` that are given, and makes them its payload."""
    payload = {}
    for name, tensor in tensors.items():
        if tensor is not None:
            getattr(header, name).CopyFrom(tensor.header())
            payload[name] = [tensor]
    return Request(operation, header, payload, reply_bytes)


def encode_whole(request: Request) -> bytes:
    return b"".join(_whole_parts(request))


def encode_step(request: Request) -> bytes:
    parts = _whole_parts(request)
    number = attnd_pb2.Call.DESCRIPTOR.fields_by_name[request.operation].number
    return b"".join([field_start(number, sum(map(len, parts))), *parts])


def _whole_parts(request: Request) -> list[bytes | memoryview]:
    # A message field that occurs twice is merged, so each tensor's data can follow the header.
    parts = [request.header.SerializeToString()]
    for field, contents in request.fields():
        buffers = list(contents)
        size = sum(map(len, buffers))
        data = field_start(field.message_type.fields_by_name["data"].number, size)
        parts += [field_start(field.number, len(data) + size), data, *buffers]
    return parts


def encode_chunks(request: Request) -> Iterator[bytes]:
    call = attnd_pb2.Call(**{request.operation: request.header})
    yield attnd_pb2.ChunkedRequest(header=call).SerializeToString()
    parts: list[memoryview] = []
    room = _CHUNK_BYTES
    for buffer in (buffer for _, buffers in request.fields() for buffer in buffers):
        if len(buffer) > room and parts:
            yield _chunk(parts)
            parts, room = [], _CHUNK_BYTES
        parts.append(buffer)
        room -= len(buffer)
    if parts:
        yield _chunk(parts)


def decode_whole(operation: str, message: bytes | memoryview) -> Reply:
    header = getattr(attnd_pb2.Result(), operation)
    data = {}
    for number, field, value in _fields(memoryview(message)):
        descriptor = header.DESCRIPTOR.fields_by_number.get(number)
        if descriptor is None or not _is_tensor(descriptor):
            header.MergeFromString(bytes(field))
            continue
        for tensor_number, tensor_field, tensor_value in _fields(value):
            if tensor_number == tensor_pb2.Tensor.DATA_FIELD_NUMBER:
                data[number] = tensor_value
            else:
                getattr(header, descriptor.name).MergeFromString(bytes(tensor_field))
    return _assemble(header, (data[number] for number in sorted(data)))


def decode_step(operation: str, message: bytes, address: str) -> Reply:
    """Raises the call's status, if it failed."""
    status = attnd_pb2.StepReply()
    wanted = attnd_pb2.Result.DESCRIPTOR.fields_by_name[operation].number
    replies = []
    for number, field, value in _fields(memoryview(message)):
        if number == attnd_pb2.StepReply.RESULT_FIELD_NUMBER:
            replies += [reply for member, _, reply in _fields(value) if member == wanted]
        else:
            status.MergeFromString(bytes(field))
    if status.code:
        raise _errors.from_status(status.code, status.message, address)
    if not replies:
        raise ServerError(f"the step's reply holds neither a status nor a result of {operation}")
    return decode_whole(operation, replies[0] if len(replies) == 1 else b"".join(replies))


def decode_chunks(operation: str, messages: Iterator[bytes]) -> Reply:
    result = attnd_pb2.ChunkedReply.FromString(next(messages, b"")).header
    if not result.HasField(operation):
        raise ServerError(f"the reply does not start with the header of a result of {operation}")
    chunks = (
        value
        for message in messages
        for number, _, value in _fields(memoryview(message))
        if number == attnd_pb2.ChunkedReply.CHUNK_FIELD_NUMBER
    )
    return _assemble(getattr(result, operation), chunks)


def decode_shared(operation: str, room: memoryview, message: bytes) -> Reply:
    """Copies the tensors out of the start of `room`."""
    header = getattr(attnd_pb2.Result.FromString(message), operation)
    tensors = (tensor for field, tensor in header.ListFields() if _is_tensor(field))
    size = sum(math.prod(tensor.shape) * NUMPY_DTYPES[tensor.dtype].itemsize for tensor in tensors)
    return _assemble(header, [room[:size]])


def _assemble(header: Any, chunks: Iterable[memoryview]) -> Reply:
    """Spreads a payload, cut anywhere, over the tensors that `header` describes."""
    tensors, unfilled = {}, []
    for field, tensor in header.ListFields():
        if _is_tensor(field):
            flat = np.empty(math.prod(tensor.shape), NUMPY_DTYPES[tensor.dtype])
            tensors[field.name] = flat.reshape(tuple(tensor.shape))
            unfilled.append(flat.view(np.uint8))
    expected, received = sum(map(len, unfilled)), 0
    for chunk in chunks:
        received += len(chunk)
        rest = np.frombuffer(chunk, np.uint8)
        for i, target in enumerate(unfilled):
            count = min(len(rest), len(target))
            target[:count] = rest[:count]
            unfilled[i], rest = target[count:], rest[count:]
    if received != expected:
        raise ServerError(f"the reply has {received} bytes of data, but its shapes need {expected}")
    return Reply(header, tensors)


def _is_tensor(field: Any) -> bool:
    return field.message_type is tensor_pb2.Tensor.DESCRIPTOR


def _chunk(parts: list[memoryview]) -> bytes:
    start = field_start(attnd_pb2.ChunkedRequest.CHUNK_FIELD_NUMBER, sum(map(len, parts)))
    return b"".join([start, *parts])


def field_start(number: int, size: int) -> bytes:
    """The tag and length that come before `size` bytes of field `number`."""
    encoded = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, size):
        encoded += bytes(
            value >> shift & 0x7F | 0x80 for shift in range(0, value.bit_length() or 1, 7)
        )
        encoded[-1] &= 0x7F
    return bytes(encoded)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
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
