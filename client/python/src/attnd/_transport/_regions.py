"""Carries requests through memory that a server on this host shares, in place of gRPC's buffers."""

import contextlib
import mmap
import os
import socket
import time
import weakref
from functools import partial

from attnd import _errors
from attnd._transport import _wire
from attnd._transport._rpc import Exchange, Transport
from attnd._transport._settings import Settings
from attnd._transport._waiting import Waiter
from attnd._transport._worker import WORKER
from attnd.v1 import attnd_pb2, shared_memory_pb2

# Smaller requests cross gRPC as quickly.
MIN_BYTES = 64 << 10
_ALIGNMENT = 256
_MAX_IDLE_REGIONS = 8
# An idle region is then released, since all callers share the server's budget for them.
_IDLE_SECONDS = 2


class NoRegion(Exception):
    """The server has no shared memory to spare for this request. Nothing was sent."""


def _disconnect(sock: socket.socket, owner: int) -> None:
    with sock, contextlib.suppress(OSError):
        # close() alone would leave it connected while a forked process holds a copy.
        if owner == os.getpid():
            sock.shutdown(socket.SHUT_RDWR)


class _Region:
    """Open until it is closed or dropped."""

    def __init__(self, settings: Settings, size: int, timeout: float | None) -> None:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.owner = os.getpid()
        self.close = weakref.finalize(self, _disconnect, sock, self.owner)
        path = settings.shared_memory
        request = shared_memory_pb2.OpenRegionRequest(
            bytes=size, authorization=dict(settings.metadata).get("authorization")
        )
        try:
            sock.settimeout(timeout)
            sock.connect(path)
            sock.send(request.SerializeToString(), socket.MSG_NOSIGNAL)
            answer, files, _, _ = socket.recv_fds(sock, 4096, 1)
        except TimeoutError:
            raise _errors.DeadlineExceeded(f"{path} gave no shared memory in time") from None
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
            no_room = isinstance(refusal, _errors.ResourceExhausted | _errors.InvalidArgument)
            raise NoRegion if no_room else refusal
        self.id = reply.id
        with open(files[0], "r+b", buffering=0) as file:
            self.memory = memoryview(mmap.mmap(file.fileno(), size))

    def exchange(self, request: _wire.Request) -> Exchange[_wire.Reply]:
        """Copies the request's tensors in."""
        call = shared_memory_pb2.SharedCall(
            call=attnd_pb2.Call(**{request.operation: request.header}), region=self.id
        )
        end = 0
        for _, buffers in request.fields():
            start = end
            for buffer in buffers:
                self.memory[end : end + len(buffer)] = buffer
                end += len(buffer)
            call.input_offsets.append(start)
            call.input_bytes.append(end - start)
            end += -end % _ALIGNMENT
        call.reply_offset, call.reply_bytes = end, len(self.memory) - end
        read = partial(_wire.decode_shared, request.operation, self.memory[end:])
        return Exchange("Shared", call.SerializeToString(), read)


class Regions:
    """A client's regions, each of which carries one call at a time. Thread-safe."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        # When each was last used. Whoever pops one owns it, so no lock is needed.
        self._idle: dict[_Region, float] = {}
        self._closed = False

    async def send(self, waiter: Waiter, request: _wire.Request) -> _wire.Reply:
        return await waiter.retry(self._transport, partial(self._attempt, waiter, request))

    def close(self) -> None:
        self._closed = True
        self._drop_idle()

    async def _attempt(self, waiter: Waiter, request: _wire.Request) -> _wire.Reply:
        size = request.size + request.reply_bytes + _ALIGNMENT * len(request.payload)
        region = self._take(size, waiter.seconds_left())
        try:
            reply = await waiter.call_once(self._transport, region.exchange(request))
        except _errors.NotFound as failure:
            # The server has restarted, and the next attempt asks the new one.
            region.close()
            self._drop_idle()
            raise _errors.Unavailable(str(failure)) from None
        except BaseException as failure:
            refused = isinstance(failure, _errors.InvalidArgument | _errors.ResourceExhausted)
            if isinstance(failure, _errors.Error) and refused and not failure._foreign:
                self._keep(region)
            else:
                # The server may yet write this call's reply there.
                region.close()
            raise
        self._keep(region)
        return reply

    def _take(self, size: int, timeout: float | None) -> _Region:
        if self._closed:
            raise _errors.Cancelled("the client is closed")
        # Most recently used first, so that those which only a burst needed expire.
        for region in reversed(self._idle.copy()):
            # A forked child must not write to its parent's.
            fits = region.owner == os.getpid() and len(region.memory) >= size
            if fits and self._idle.pop(region, None) is not None:
                return region
        # They are all too small, and count against the server's budget.
        self._drop_idle()
        # Up to an eighth more, so that requests which grow slowly seldom need a new one.
        step = 1 << (size.bit_length() - 4)
        return _Region(self._transport.settings, size + -size % step, timeout)

    def _keep(self, region: _Region) -> None:
        if self._closed or len(self._idle) >= _MAX_IDLE_REGIONS:
            region.close()
        else:
            WORKER.later(1.1 * _IDLE_SECONDS, partial(self._drop_idle, _IDLE_SECONDS))
            self._idle[region] = time.monotonic()

    def _drop_idle(self, seconds: float = 0) -> None:
        for region, used in self._idle.copy().items():
            if time.monotonic() - used >= seconds and self._idle.pop(region, None) is not None:
                region.close()
