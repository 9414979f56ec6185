"""The TCP connections to one address, since one carries only about 1.4 GB/s."""

import itertools
from functools import partial
from typing import Any

import grpc

from attnd import _errors
from attnd._transport import _worker
from attnd._transport._address import Destination
from attnd._transport._settings import Settings
from attnd._transport._streams import Stream
from attnd._transport._worker import WORKER
from attnd.v1 import attnd_pb2

SERVICE = attnd_pb2.DESCRIPTOR.services_by_name["Attnd"]

_OPTIONS: list[tuple[str, int | str]] = [
    # The server's own limit on a message. gRPC's default is 4 MiB.
    ("grpc.max_receive_message_length", 64 << 20),
    # gRPC would otherwise fold all channels to an address into one connection.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC would send even loopback traffic to the proxy that http_proxy names.
    ("grpc.enable_http_proxy", 0),
    # A replica that is back must be found within a call's retries. gRPC would wait up to 120 s to
    # connect again, and 30 s to look a name up again.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # A machine that has vanished closes no connection, so its calls would wait for ever.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    # gRPC would stop after two pings in a call that sends nothing more, as a long one does.
    ("grpc.http2.max_pings_without_data", 0),
    # gRPC's optional filters add a tenth to a step. Older releases enforce deadlines in one.
    ("grpc.minimal_stack", 1),
    ("grpc.enable_deadline_checking", 1),
    # A download is read by the thread that unpacks it, with no hand-off for each message.
    ("SingleThreadedUnaryStream", 1),
]
_HEALTH_CHECKS = ("grpc.service_config", '{"healthCheckConfig": {"serviceName": ""}}')


def _open_channel(
    destination: Destination, settings: Settings, *more: tuple[str, str]
) -> grpc.Channel:
    options = [*_OPTIONS, *more]
    if destination.balanced:
        options.append(("grpc.lb_policy_name", "round_robin"))
    # TLS checks a server's certificate against the authority.
    if authority := settings.server_name or destination.authority:
        options.append(("grpc.default_authority", authority))
    if settings.credentials is None:
        return grpc.insecure_channel(destination.target, options)
    return grpc.secure_channel(destination.target, settings.credentials, options)


class PooledChannel:
    def __init__(self, channel: grpc.Channel) -> None:
        # The bytes of each call in flight.
        self.calls: dict[object, int] = {}
        self.channel = channel
        self.methods: dict[str, Any] = {}
        for method in SERVICE.methods:
            streamed = method.name in ("Chunked", "Split")
            bind = channel.stream_stream if streamed else channel.unary_unary
            self.methods[method.name] = bind(f"/{SERVICE.full_name}/{method.name}")
        # Chunked, for a request that is only a header.
        self.methods["Download"] = channel.unary_stream(f"/{SERVICE.full_name}/Chunked")
        self.methods["Shared"] = channel.unary_unary("/attnd.v1.SharedMemory/Shared")
        self.bind_steps = partial(channel.stream_stream, f"/{SERVICE.full_name}/Steps")


class Channels:
    """Each is made when first chosen, so serial calls need only one. Runs on the worker."""

    def __init__(self, destination: Destination, settings: Settings) -> None:
        self.closed = False
        self.streams: list[Stream] = []
        self._destination = destination
        self._settings = settings
        self._pool: list[PooledChannel] = []
        # Leads only to replicas whose health is SERVING.
        self._healthy: PooledChannel | None = None
        self._streams_opened = itertools.count()

    def for_call(self, wants_healthy: bool) -> PooledChannel:
        """The channel with the fewest bytes in flight, so that small calls pass large ones."""
        if wants_healthy and self._destination.balanced:
            self._healthy = self._healthy or self._connect(_HEALTH_CHECKS)
            return self._healthy
        loads = [sum(entry.calls.copy().values()) for entry in self._pool]
        loads += [0] * (len(loads) < self._settings.connections)
        return self._entry(loads.index(min(loads)))

    def for_stream(self) -> PooledChannel:
        """Round robin, since a stream's traffic is not known."""
        return self._entry(next(self._streams_opened) % self._settings.connections)

    def disconnect(self) -> None:
        """Cancels every RPC. A later one connects again."""
        WORKER.closers.discard(self.disconnect)
        entries = [*self._pool, self._healthy]
        self._pool, self._healthy, self.streams = [], None, []
        for entry in filter(None, entries):
            entry.channel.close()

    def close(self) -> None:
        self.closed = True
        self.disconnect()

    def _entry(self, index: int) -> PooledChannel:
        if index >= len(self._pool):
            self._pool.append(self._connect())
            return self._pool[-1]
        return self._pool[index]

    def _connect(self, *options: tuple[str, str]) -> PooledChannel:
        if self.closed:
            raise _errors.Cancelled("the client is closed")
        _worker.prepare_grpc_for_forks()
        entry = PooledChannel(_open_channel(self._destination, self._settings, *options))
        WORKER.closers.add(self.disconnect)
        return entry
