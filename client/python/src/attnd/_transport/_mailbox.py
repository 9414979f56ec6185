"""A region of memory that a server on this host shares, and calls through its mailbox.

shared_memory.proto has the protocol.
"""

import contextlib
import itertools
import mmap
import os
import socket
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from attnd import _errors
from attnd._tensors import _gpu, _payload
from attnd._tensors._arrays import Array
from attnd._transport import _replies, _spinning, _wire
from attnd._transport._rpc import Exchange, Transport
from attnd._transport._settings import Settings
from attnd._transport._streams import NotSent
from attnd._transport._waiting import Waiter
from attnd._transport._worker import WORKER
from attnd.v1 import shared_memory_pb2, tensor_pb2

# The mailbox's words, by index.
_POSTED, _CALL_BYTES, _ASLEEP, _ANNOUNCED = 0, 1, 2, 3
_ANSWERED, _REPLY_BYTES, _POLLING, _HEARD = 16, 17, 18, 19
_CALL_FIELD = shared_memory_pb2.SharedCall.CALL_FIELD_NUMBER
_REPLY_OFFSET = 128
_CALL_OFFSET = 4096
MAX_CALL_BYTES = 15 << 20
# Room for all of a SharedCall but its Call, and for one cache that the Call does not name yet.
_PLACES_BYTES = 256
_ALIGNMENT = 256
# A larger call is a prefill. The kernels before it are long, and the server's would interrupt them.
_MAX_ANNOUNCED_BYTES = 1 << 20

# A server that does not read from the socket for this long is frozen.
_PING_SECONDS = 15


class Layout(NamedTuple):
    """Where a call's tensors lie in a region."""

    inputs: int
    reply: int
    end: int
    # The fields of a SharedCall that say so, but for the size of the reply's room.
    encoded: bytes


@lru_cache(maxsize=256)
def layout(call_bytes: int, field_bytes: tuple[int, ...], reply_bytes: int) -> Layout:
    inputs = _aligned(_CALL_OFFSET + call_bytes + _PLACES_BYTES)
    *offsets, end = itertools.accumulate(field_bytes, initial=inputs)
    reply = _aligned(end)
    places = shared_memory_pb2.SharedCall(
        input_offsets=offsets, input_bytes=field_bytes, reply_offset=reply
    )
    return Layout(inputs, reply, reply + reply_bytes, places.SerializeToString())


@lru_cache(maxsize=256)
def _encode_room(size: int) -> bytes:
    return shared_memory_pb2.SharedCall(reply_bytes=size).SerializeToString()


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def _is_done_with_kernels(request: _wire.Request) -> bool:
    """Whether a GPU that the two share can switch to the server while the tensors are copied."""
    return request.header.payload_bytes <= _MAX_ANNOUNCED_BYTES and all(
        type(array) is not _gpu.GpuArray or array.is_contiguous for array, _ in request.parts
    )


def _disconnect(sock: socket.socket, owner: int) -> None:
    # close() alone would leave it connected while a forked process holds a copy.
    if owner == os.getpid():
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)


def _release(sock: socket.socket, owner: int, pins: list[tuple[Array, Any]]) -> None:
    with sock:
        _disconnect(sock, owner)
    # `pins` keeps the memory mapped until it is unpinned. Otherwise CUDA would treat the next
    # mapping at that address as pinned.
    while pins:
        _gpu.unpin(*pins.pop())


class Region:
    """Carries one call at a time. It is open until it is closed or dropped."""

    _id: bytes
    _memory: memoryview
    _words: memoryview
    _bytes: _gpu.HostBytes

    def __init__(self, settings: Settings) -> None:
        self.owner = os.getpid()
        # The bytes that the ids of its server's caches begin with. Empty if it has no mailbox.
        self.server = b""
        self.size = 0
        self._settings, self._path = settings, settings.shared_memory
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        self._pins: list[tuple[Array, Any]] = []
        self._tried_pinning = False
        WORKER.when_collected(self, partial(_release, self._socket, self.owner, self._pins))

    async def open(self, waiter: Waiter, size: int) -> None:
        """Raises NotSent if the server has no room for it."""
        path, token = self._path, dict(self._settings.metadata).get("authorization")
        request = shared_memory_pb2.OpenRegionRequest(bytes=size, authorization=token, mailbox=True)
        try:
            self._socket.connect(path)
            self._socket.send(request.SerializeToString(), socket.MSG_NOSIGNAL)
            if not await waiter.readable(self._socket, 2 * _PING_SECONDS):
                raise NotSent
            answer, files, _, _ = socket.recv_fds(self._socket, 4096, 1)
        except BlockingIOError:
            raise NotSent from None
        except TimeoutError:
            # From a signal's handler.
            raise
        except OSError as failure:
            raise _errors.Unavailable(
                f"cannot get shared memory from {path}: {failure.strerror or failure}; is that the "
                "server's --shared-memory-socket?"
            ) from None
        reply = shared_memory_pb2.OpenRegionReply.FromString(answer)
        if not files:
            if not reply.code:
                raise _errors.Unavailable(f"{path} gave no shared memory")
            refusal = _errors.from_status(reply.code, reply.message, path)
            raise refusal if isinstance(refusal, _errors.Unauthenticated) else NotSent
        with open(files[0], "r+b", buffering=0) as file:
            self._memory = memoryview(mmap.mmap(file.fileno(), size))
        self._bytes = _gpu.HostBytes(np.frombuffer(self._memory, np.uint8))
        self._words = self._memory[:_REPLY_OFFSET].cast("I")
        self._id, self.server, self.size = reply.id, reply.server, size

    async def belongs_to(self, waiter: Waiter, transport: Transport) -> bool:
        """Whether that leads to this region's server, as no other can compute in the region."""
        x = tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=[1])
        call = shared_memory_pb2.SharedCall(
            call={"softmax": {"x": x}},
            region=self._id,
            input_offsets=[_CALL_OFFSET],
            input_bytes=[4],
            reply_offset=_CALL_OFFSET + _ALIGNMENT,
            reply_bytes=4,
        )
        try:
            await waiter.call_once(transport, Exchange("Shared", call.SerializeToString(), bytes))
        except _errors.NotFound:
            return False
        return True

    def close(self) -> None:
        """Any thread may, and so cancels the call under way."""
        _disconnect(self._socket, self.owner)

    def is_free(self) -> bool:
        """Whether the server is done with all that was posted."""
        return self._words[_ANSWERED] == self._words[_POSTED]

    async def pack(self, waiter: Waiter, request: _wire.Request, inputs: int) -> None:
        """Copies the request's tensors to the offset `inputs`."""
        if request.gpu is not None:
            if not self._tried_pinning:
                await waiter.in_threads([partial(self._pin, request.gpu.device)])
            if _is_done_with_kernels(request):
                self._words[_ANNOUNCED] = self._next_number()
        if copies := _payload.pack(request.parts, self._bytes, inputs):
            await waiter.copy(copies, request.header.payload_bytes)

    async def call(
        self, waiter: Waiter, request: _wire.Request, places: Layout, call: bytes
    ) -> _wire.Reply:
        """For a request that has been packed. `call` is its encode_call()."""
        words, room = self._words, places.reply
        message = _wire.field_start(_CALL_FIELD, len(call)) + call + places.encoded
        message += _encode_room(self.size - room)
        self._memory[_CALL_OFFSET : _CALL_OFFSET + len(message)] = message
        words[_CALL_BYTES] = len(message)
        waiter.seconds_left()
        words[_POSTED] = self._next_number()
        if not words[_POLLING]:
            self._ring()
        results = _replies.Results(request)
        results.expect()
        if not (waiter.may_spin and _spinning.until(self.is_free)):
            await self._sleep(waiter)

        answer = bytes(self._memory[_REPLY_OFFSET : _REPLY_OFFSET + words[_REPLY_BYTES]])
        header = _replies.decode_step_header(request, self._path, answer)
        if request.into is None and (
            request.gpu is not None or request.header.reply_bytes <= _payload.BLOCK_BYTES
        ):
            return results.from_memory(header, self._bytes, room)
        return await self._copy_out(waiter, request, header, room)

    async def _copy_out(
        self, waiter: Waiter, request: _wire.Request, header: Any, start: int
    ) -> _wire.Reply:
        receiver = _replies.Receiver(request, header)
        payload, step = self._bytes.array[start : start + receiver.size], _payload.BLOCK_BYTES
        offsets = range(0, receiver.size, step)
        copies = [partial(receiver.write, i, payload[i : i + step]) for i in offsets]
        await waiter.copy(copies, receiver.size)
        return receiver.reply

    def _next_number(self) -> int:
        return (self._words[_POSTED] + 1) & 0xFFFFFFFF

    def _pin(self, device: Any) -> None:
        """Copies work without, only more slowly."""
        self._tried_pinning = True
        if _gpu.pin(self._bytes.array, device):
            self._pins.append((self._bytes.array, device))

    async def _sleep(self, waiter: Waiter) -> None:
        words = self._words
        words[_ASLEEP] = 1
        while not self.is_free():
            heard = words[_HEARD]
            self._ring()
            if self.is_free():
                break
            if await waiter.readable(self._socket, _PING_SECONDS):
                if not self._is_connected() and not self.is_free():
                    raise self._lost("it has closed the region")
            elif words[_HEARD] == heard and not self.is_free():
                raise self._lost(f"it has not read from its socket for {_PING_SECONDS} s")
        words[_ASLEEP] = 0

    def _ring(self) -> None:
        # A full socket will wake the server anyway, and a closed one shows when it is read.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            self._socket.send(b"\0", socket.MSG_NOSIGNAL)

    def _is_connected(self) -> bool:
        try:
            return bool(self._socket.recv(1))
        except BlockingIOError:
            return True
        except ConnectionError:
            return False

    def _lost(self, reason: str) -> _errors.Unavailable:
        return _errors.Unavailable(f"attnd at {self._path} is unavailable: {reason}")
