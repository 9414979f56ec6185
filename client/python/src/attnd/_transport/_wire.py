"""Any operation's request and reply, and the request as gRPC messages, whole or in chunks.

Protobuf would copy a tensor's bytes twice. So it handles only the headers, and the `data` fields
are framed here, with one copy into the message that grpcio takes.
"""

import bisect
import ctypes
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from attnd._tensors import _payload
from attnd._tensors._arrays import Array, DType
from attnd._tensors._payload import WIRE_DTYPES, Block, Part, WireTensor
from attnd.v1 import attnd_pb2

# Protobuf's wire type for bytes and messages.
LENGTH_DELIMITED = 2

# Each copy that releases the GIL has to wait for it again, so many small ones keep it.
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


# The name, shape, dtype and bytes of a reply's tensor.
Output: TypeAlias = tuple[str, tuple[int, ...], DType, int]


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
        self.field_bytes = tuple(each.size for each in fields)
        self.payload_bytes = sum(self.field_bytes)
        self.size = len(self.encoded) + self.payload_bytes
        # The size of the reply's tensors, or the most that it can be.
        self.reply_bytes = reply_bytes
        # Those of the last small reply, which the next is likely to have too.
        self.last_outputs: list[Output] = []

    @functools.cached_property
    def caches_number(self) -> int:
        return int(self.descriptor.fields_by_name["caches"].number)


@dataclass(slots=True)
class Request:
    header: Header
    # Those of all its fields, in order.
    parts: list[Part]
    # A CUDA tensor on the device that the results are for, if they are for one.
    gpu: Any = None
    # Contiguous arrays to receive the reply's tensors in, by name. Default: new ones.
    into: Mapping[str, Array] | None = None
    # An encoded Caches message, or empty if it names no cache.
    caches: bytes = b""
    # The Lease of a region that holds its parts already.
    staged: Any = None
    # What makes a view of a new array that is nearer to the form and kind that the caller wants.
    view: Callable[[Any], Any] | None = None

    def encode_header(self) -> bytes:
        """The operation's request message, with no `data` set."""
        if not self.caches:
            return self.header.encoded
        header, caches = self.header, self.caches
        return header.encoded + field_start(header.caches_number, len(caches)) + caches

    def encode_call(self) -> bytes:
        """That, as a Call."""
        encoded = self.encode_header()
        return field_start(self.header.member, len(encoded)) + encoded


@dataclass(slots=True)
class Reply:
    header: Any
    # Writable, and owned by nobody else: ndarrays, or tensors on the request's GPU. With
    # Request.view, they may be what that gives.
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


def _join_unlocked(framing: bytes, buffers: Sequence[bytes | memoryview]) -> bytes:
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


def framed(number: int, value: bytes) -> bytes:
    return field_start(number, len(value)) + value


@functools.lru_cache(maxsize=256)
def field_start(number: int, size: int) -> bytes:
    """The tag and length that come before `size` bytes of field `number`."""
    encoded = []
    for value in (number << 3 | LENGTH_DELIMITED, size):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
