"""Reads a reply out of gRPC messages, whole or in chunks, with one copy of a large tensor."""

import math
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from attnd import _errors
from attnd._errors import ServerError
from attnd._tensors import _gpu
from attnd._tensors._arrays import Array
from attnd._transport._wire import LENGTH_DELIMITED, NUMPY_DTYPES, Output, Reply, Request
from attnd.v1 import attnd_pb2, tensor_pb2

# Protobuf's other wire types.
_VARINT = 0
_FIXED_BYTES = {1: 8, 5: 4}

_MALFORMED = "the reply is not a protobuf message"
# Protobuf copies this much twice in less time than Python takes to find the fields.
_MAX_PARSED_BYTES = _gpu.STAGING_BYTES


def _tensor_fields(message: Any) -> list[str]:
    fields = sorted(message.fields, key=attrgetter("number"))
    return [each.name for each in fields if each.message_type is tensor_pb2.Tensor.DESCRIPTOR]


# For each operation, the tensor fields of its reply in the order of their numbers.
_OUTPUTS = {x.name: _tensor_fields(x.message_type) for x in attnd_pb2.Result.DESCRIPTOR.fields}


class Receiver:
    """The arrays for a reply's tensors, which threads may fill with pieces of its payload."""

    def __init__(self, request: Request, header: Any) -> None:
        self.reply = Reply(header, {})
        self.size = 0
        self._targets: list[tuple[int, Array]] = []
        for name, shape, dtype, size in _outputs(request, header):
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


class Results:
    """The memory for a small reply's tensors, which is best made while the server works."""

    def __init__(self, request: Request) -> None:
        self._request = request
        # For each tensor: what takes its elements, and what the reply will hold.
        self._made: dict[Output, tuple[memoryview | _gpu.Upload, Any]] = {}

    def expect(self) -> None:
        """Makes it for the tensors that the last reply to the same header had."""
        self._made = {output: self._make(output) for output in self._request.header.last_outputs}

    def from_memory(self, header: Any, source: _gpu.HostBytes, start: int) -> Reply:
        """For tensors that lie end to end from that offset."""
        reply = Reply(header, {})
        for _, size, target in self._targets(reply):
            if isinstance(target, memoryview):
                target[:] = source.view[start : start + size]
            else:
                target.copy_from(source, start)
            start += size
        return reply

    def from_message(self, header: Any) -> Reply:
        """NumPy's copy would give the GIL away, and getting it back takes longer than the copy."""
        reply = Reply(header, {})
        for name, size, target in self._targets(reply):
            _check_size(len(data := getattr(header, name).data), size)
            if isinstance(target, memoryview):
                target[:] = data
            else:
                target.write(data)
        return reply

    def _targets(self, reply: Reply) -> Iterator[tuple[str, int, memoryview | _gpu.Upload]]:
        """Puts each tensor in the reply, and gives its name, its bytes and what takes them."""
        self._request.header.last_outputs = found = _outputs(self._request, reply.header)
        for output in found:
            name, _, _, size = output
            target, reply.tensors[name] = self._made.get(output) or self._make(output)
            yield name, size, target

    def _make(self, output: Output) -> tuple[memoryview | _gpu.Upload, Any]:
        (_, shape, dtype, size), request = output, self._request
        target: memoryview | _gpu.Upload
        if request.gpu is None:
            memory = np.empty(size, np.uint8)
            target, whole = memory.data, np.ndarray(shape, dtype, memory)
        else:
            target = _gpu.Upload(shape, dtype, request.gpu)
            whole = target.tensor
        return target, request.view(whole) if request.view else whole


def _outputs(request: Request, header: Any) -> list[Output]:
    """The tensors that a reply's header describes."""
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


def decode_step(request: Request, results: Results, address: str, message: bytes) -> Reply:
    """Raises the call's status, if it failed."""
    if len(message) <= _MAX_PARSED_BYTES:
        header = decode_step_header(request, address, message)
        if request.into is None:
            return results.from_message(header)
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


def _assemble(request: Request, header: Any, pieces: Sequence[bytes | memoryview]) -> Reply:
    receiver, end = Receiver(request, header), 0
    for piece in filter(None, pieces):
        end = receiver.write(end, piece)
    _check_size(end, receiver.size)
    return receiver.reply


def _check_size(received: int, expected: int) -> None:
    if received != expected:
        raise ServerError(f"the reply has {received} bytes of data, but its shapes need {expected}")


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, whole encoding and value, without copying."""
    end = 0
    while end < len(message):
        start = end
        tag, value_start = _read_varint(message, start)
        if tag & 7 == LENGTH_DELIMITED:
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
