"""Any operation's request and reply as gRPC messages, whole or in chunks.

Protobuf would copy a tensor's bytes twice each way. So it handles only the headers, and the `data`
fields are framed here: one copy into the message that grpcio takes, one out of the one it gives.
"""

import bisect
import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from attnd import _errors
from attnd._errors import ServerError
from attnd._tensors import _gpu, _payload
from attnd._tensors._arrays import Array, DType
from attnd._tensors._payload import WIRE_DTYPES, Block, Part, WireTensor
from attnd.v1 import attnd_pb2, tensor_pb2

# Protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}

_MALFORMED = "the reply is not a protobuf message"
# Protobuf copies this much twice in less time than Python takes to find the fields.
_MAX_PARSED_BYTES = 128 << 10
# Each has to win the GIL back.
_MAX_UNLOCKED_COPIES = 4
NUMPY_DTYPES = {wire: dtype.newbyteorder("<") for dtype, wire in WIRE_DTYPES.items()}

# From a null pointer, it makes a bytes object for its maker to fill.
_new_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_PYBUF_WRITE = 0x200


def _tensor_fields(message: Any) -> list[str]:
    fields = sorted(message.fields, key=attrgetter("number"))
    return [each.name for each in fields if each.message_type is tensor_pb2.Tensor.DESCRIPTOR]


# For each operation, the tensor fields of its reply in the order of their numbers.
_OUTPUTS = {x.name: _tensor_fields(x.message_type) for x in attnd_pb2.Result.DESCRIPTOR.fields}


class Field(NamedTuple):
    """A tensor or a mask list of a request."""

    name: str
    tensors: list[tuple[DType, tuple[int, ...]]]
    # Its bytes, and what comes before them in a whole message.
    size: int
    framing: bytes


class Header:
    """All of a request but its caches and its tensors' bytes, so repeated steps can share one."""

    def __init__(
        self, operation: str, message: Any, fields: Sequence[Field], reply_bytes: int
    ) -> None:
        # The operation's member of Call and Result.
        self.operation = operation
        self.member: int = attnd_pb2.Call.DESCRIPTOR.fields_by_name[operation].number
        self.descriptor = message.DESCRIPTOR
        self.encoded: bytes = message.SerializeToString()
        # In the order of their numbers.
        self.fields = fields
        self.payload_bytes = sum(each.size for each in fields)
        self.size = len(self.encoded) + self.payload_bytes
        # The size of the reply's tensors, or the most that it can be.
        self.reply_bytes = reply_bytes


@dataclass(slots=True)
class Request:
    header: Header
    # Those of all its fields, in order.
    parts: list[Part]
    # A CUDA tensor on the device that the results are for, if they are for one.
    gpu: Any = None
    # Contiguous arrays to receive the reply's tensors in, by name. Default: new ones.
    into: Mapping[str, Array] | None = None
    # A Caches message.
    caches: Any = None
    # The Lease of a region that holds its parts already.
    staged: Any = None

    def encode_header(self) -> bytes:
        """The operation's request message, with no `data` set."""
        if self.caches is None:
            return self.header.encoded
        number = self.header.descriptor.fields_by_name["caches"].number
        return self.header.encoded + framed(number, self.caches.SerializeToString())

    def encode_call(self) -> bytes:
        """That, as a Call."""
        return framed(self.header.member, self.encode_header())


@dataclass(slots=True)
class Reply:
    header: Any
    # Writable, and owned by nobody else: ndarrays, or tensors on the request's GPU.
    tensors: dict[str, Any]
    request_id: str = ""


class Prepared(NamedTuple):
    """A request, and what makes the caller's result of its reply."""

    request: Request
    finish: Callable[[Reply], Any]


def request(
    operation: str,
    message: Any,
    tensors: Mapping[str, WireTensor | list[WireTensor] | None],
    reply_bytes: int,
    gpu: Any = None,
) -> Request:
    """Describes in `message` each tensor that is given. A list is a mask list that it has."""
    fields: list[Field] = []
    parts: list[Part] = []
    descriptors = message.DESCRIPTOR.fields_by_name
    for name in sorted(tensors, key=lambda name: descriptors[name].number):
        if not (given := tensors[name]):
            continue
        if isinstance(given, WireTensor):
            getattr(message, name).CopyFrom(given.header())
            given = [given]
        size = sum(tensor.wire_bytes for tensor in given)
        parts += (part for tensor in given for part in tensor.parts)
        # A message field that occurs twice is merged, so each tensor's data can follow the header.
        data = field_start(descriptors[name].message_type.fields_by_name["data"].number, size)
        framing = field_start(descriptors[name].number, len(data) + size) + data
        described = [(tensor.dtype, tensor.shape) for tensor in given]
        fields.append(Field(name, described, size, framing))
    return Request(Header(operation, message, fields, reply_bytes), parts, gpu)


def encode_whole(request: Request) -> bytes:
    return b"".join(_whole_pieces(request))


def encode_step(request: Request) -> bytes:
    pieces = _whole_pieces(request)
    return b"".join([field_start(request.header.member, sum(map(len, pieces))), *pieces])


def _whole_pieces(request: Request) -> list[bytes | memoryview]:
    pieces: list[bytes | memoryview] = [request.encode_header()]
    buffers = iter(_payload.buffers(request.parts))
    for each in request.header.fields:
        pieces.append(each.framing)
        left = each.size
        while left:
            pieces.append(buffer := next(buffers))
            left -= len(buffer)
    return pieces


def encode_chunks(blocks: Sequence[Block], start: int, end: int) -> Iterator[bytes]:
    """The ChunkedRequests for bytes [start, end) of a payload."""
    first = bisect.bisect_right(blocks, start, key=attrgetter("end"))
    while start < end:
        limit = start + _payload.BLOCK_BYTES
        last = bisect.bisect_right(blocks, limit, first + 1, key=attrgetter("end"))
        last = bisect.bisect_left(blocks, end, first + 1, last, key=attrgetter("start"))
        chosen = blocks[first:last]
        buffers = _payload.buffers([(block.array, block.dtype) for block in chosen])
        stop = min(end, chosen[-1].end)
        buffers[-1] = buffers[-1][: stop - chosen[-1].start]
        buffers[0] = buffers[0][start - chosen[0].start :]
        framing = field_start(attnd_pb2.ChunkedRequest.CHUNK_FIELD_NUMBER, stop - start)
        yield _join_unlocked(framing, buffers)
        first, start = last, stop


def _join_unlocked(framing: bytes, buffers: Sequence[memoryview]) -> bytes:
    """bytes.join would hold the GIL, which grpcio needs for its own copy of every message."""
    if len(buffers) > _MAX_UNLOCKED_COPIES:
        return b"".join([framing, *buffers])
    message: bytes = _new_bytes(None, len(framing) + sum(map(len, buffers)))
    address, end = np.frombuffer(message, np.uint8).ctypes.data, len(framing)
    target = np.frombuffer(_view_of(address, len(message), _PYBUF_WRITE), np.uint8)
    target.data[:end] = framing
    for buffer in buffers:
        start, end = end, end + len(buffer)
        target[start:end] = np.frombuffer(buffer, np.uint8)
    return message


class Receiver:
    """The arrays for a reply's tensors, which threads may fill with pieces of its payload."""

    def __init__(self, request: Request, header: Any) -> None:
        self.reply = Reply(header, {})
        self.size = 0
        self._targets: list[tuple[int, Array]] = []
        for name, shape, dtype, size in outputs(request, header):
            if request.into is not None:
                array = request.into[name]
                if (array.shape, array.dtype) != (shape, dtype):
                    raise ServerError(f"the reply's {name} is not of the shape and dtype asked for")
            elif request.gpu is not None and size:
                array = _gpu.pinned(size, request.gpu.device).view(dtype).reshape(shape)
            else:
                array = np.empty(shape, dtype)
            self.reply.tensors[name] = array
            self._targets.append((self.size, array.ravel().view(np.uint8)))
            self.size += size

    def write(self, start: int, piece: Any) -> int:
        """Returns where the piece ends. Whatever lies past the tensors is dropped."""
        source = np.frombuffer(piece, np.uint8)
        end = start + len(source)
        for offset, target in self._targets:
            low, high = max(start, offset), min(end, offset + len(target))
            if low < high:
                target[low - offset : high - offset] = source[low - start : high - start]
        return end

    def write_chunks(self, messages: Iterator[bytes], start: int, end: int) -> None:
        """Takes the ChunkedReplies for bytes [start, end), which may be cut anywhere."""
        position = start
        for message in messages:
            for number, _, value in _fields(memoryview(message)):
                if number == attnd_pb2.ChunkedReply.CHUNK_FIELD_NUMBER:
                    position = self.write(position, value)
        _check_size(position - start, end - start)


def outputs(request: Request, header: Any) -> list[tuple[str, tuple[int, ...], DType, int]]:
    """The name, shape, dtype and bytes of each tensor that a reply's header describes."""
    found = []
    for name in _OUTPUTS[request.header.operation]:
        if header.HasField(name):
            tensor = getattr(header, name)
            shape, dtype = tuple(tensor.shape), NUMPY_DTYPES[tensor.dtype]
            found.append((name, shape, dtype, math.prod(shape) * dtype.itemsize))
    return found


def decode_whole(request: Request, message: bytes | memoryview) -> Reply:
    operation = request.header.operation
    header = getattr(attnd_pb2.Result(), operation)
    data = {}
    for number, whole, value in _fields(memoryview(message)):
        descriptor = header.DESCRIPTOR.fields_by_number.get(number)
        if descriptor is None or descriptor.name not in _OUTPUTS[operation]:
            header.MergeFromString(bytes(whole))
            continue
        for tensor_number, tensor_field, tensor_value in _fields(value):
            if tensor_number == tensor_pb2.Tensor.DATA_FIELD_NUMBER:
                data[number] = tensor_value
            else:
                getattr(header, descriptor.name).MergeFromString(bytes(tensor_field))
    return _assemble(request, header, [data[number] for number in sorted(data)])


def decode_step(request: Request, address: str, message: bytes) -> Reply:
    """Raises the call's status, if it failed."""
    if len(message) <= _MAX_PARSED_BYTES:
        header = decode_step_header(request, address, message)
        if request.into is None:
            return Reply(header, _copy_tensors(request, header))
        data = [getattr(header, name).data for name in _OUTPUTS[request.header.operation]]
        return _assemble(request, header, data)
    replies = [
        reply
        for number, _, result in _fields(memoryview(message))
        if number == attnd_pb2.StepReply.RESULT_FIELD_NUMBER
        for member, _, reply in _fields(result)
        if member == request.header.member
    ]
    if not replies:
        decode_step_header(request, address, message)
    return decode_whole(request, replies[0] if len(replies) == 1 else b"".join(replies))


def decode_step_header(request: Request, address: str, message: bytes) -> Any:
    """The operation's reply message in a StepReply. Raises the call's status, if it failed."""
    step, operation = attnd_pb2.StepReply.FromString(message), request.header.operation
    if step.code:
        raise _errors.from_status(step.code, step.message, address)
    if not (result := step.result).HasField(operation):
        raise ServerError(f"the step's reply holds neither a status nor a result of {operation}")
    return getattr(result, operation)


def decode_chunked_header(request: Request, messages: Iterator[bytes]) -> Any:
    result = attnd_pb2.ChunkedReply.FromString(next(messages, b"")).header
    if not result.HasField(operation := request.header.operation):
        raise ServerError(f"the reply does not start with the header of a result of {operation}")
    return getattr(result, operation)


def decode_chunks(request: Request, messages: Iterator[bytes]) -> Reply:
    receiver = Receiver(request, decode_chunked_header(request, messages))
    receiver.write_chunks(messages, 0, receiver.size)
    return receiver.reply


def _copy_tensors(request: Request, header: Any) -> dict[str, Any]:
    """NumPy's copy would give the GIL away, and getting it back takes longer than the copy."""
    tensors = {}
    for name, shape, dtype, size in outputs(request, header):
        data = bytearray(getattr(header, name).data)
        _check_size(len(data), size)
        array = np.ndarray(shape, dtype, data)
        tensors[name] = array if request.gpu is None else _gpu.upload(array, request.gpu)
    return tensors


def _assemble(request: Request, header: Any, pieces: Sequence[bytes | memoryview]) -> Reply:
    receiver, end = Receiver(request, header), 0
    for piece in filter(None, pieces):
        end = receiver.write(end, piece)
    _check_size(end, receiver.size)
    return receiver.reply


def _check_size(received: int, expected: int) -> None:
    if received != expected:
        raise ServerError(f"the reply has {received} bytes of data, but its shapes need {expected}")


def framed(number: int, value: bytes) -> bytes:
    return field_start(number, len(value)) + value


def field_start(number: int, size: int) -> bytes:
    """The tag and length that come before `size` bytes of field `number`."""
    encoded = []
    for value in (number << 3 | _LENGTH_DELIMITED, size):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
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
