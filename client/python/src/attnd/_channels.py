"""The TCP connections to one address, since one carries only about 1.4 GB/s."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from attnd import _errors
from attnd.v1 import attnd_pb2

SERVICE = attnd_pb2.DESCRIPTOR.services_by_name["Attnd"]

_OPTIONS = [
    # The server's own limit on a message. gRPC's default is 4 MiB.
    ("grpc.max_receive_message_length", 64 << 20),
    # gRPC would otherwise fold all channels to an address into one connection.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC would send even loopback traffic to the proxy that http_proxy names.
    ("grpc.enable_http_proxy", 0),
]


class _Lane:
    def __init__(self, address: str) -> None:
        self.bytes = 0
        self.channel = channel = grpc.insecure_channel(address, _OPTIONS)
        self.methods: dict[str, Any] = {}
        for method in SERVICE.methods:
            streamed = method.name in ("Chunked", "Steps")
            bind = channel.stream_stream if streamed else channel.unary_unary
            self.methods[method.name] = bind(f"/{SERVICE.full_name}/{method.name}")


class Channels:
    """Each is made when first chosen, so calls that never overlap need only one. Thread-safe."""

    def __init__(self, address: str, most: int) -> None:
        self.closed = False
        self._address = address
        self._most = most
        self._lanes: list[_Lane] = []
        self._streams = itertools.count()
        # Re-entrant, since the garbage collector may end an abandoned call at any point.
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def for_call(self, method: str, size: int) -> Iterator[Any]:
        """On the channel with the fewest bytes under way, so that small calls pass large ones."""
        with self._lock:
            loads = [lane.bytes for lane in self._lanes] + [0] * (len(self._lanes) < self._most)
            lane = self._lane(loads.index(min(loads)))
            lane.bytes += size
        try:
            yield lane.methods[method]
        finally:
            with self._lock:
                lane.bytes -= size

    def for_stream(self, method: str) -> Any:
        """On each channel in turn, since a stream's traffic is not known."""
        with self._lock:
            return self._lane(next(self._streams) % self._most).methods[method]

    def close(self) -> None:
        with self._lock:
            self.closed = True
        for lane in self._lanes:
            lane.channel.close()

    def _lane(self, index: int) -> _Lane:
        if self.closed:
            raise _errors.Cancelled("the client is closed")
        if index == len(self._lanes):
            self._lanes.append(_Lane(self._address))
        return self._lanes[index]
