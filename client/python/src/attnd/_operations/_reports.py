"""What a server says about itself, a cache or a call, as plain frozen values."""

import builtins
from dataclasses import dataclass
from typing import Any, TypeVar

from attnd._errors import VerificationFailed
from attnd._tensors._arrays import DType
from attnd._transport._wire import NUMPY_DTYPES, Reply
from attnd.v1 import attnd_pb2, cache_pb2, context_pb2

T = TypeVar("T")


@dataclass(frozen=True)
class Verification:
    """A result compared with the server's float64 reference. Large requests are sampled."""

    relative_error: float
    max_absolute_error: float
    tolerance: float
    passed: bool
    rows_checked: int
    rows_total: int


@dataclass(frozen=True)
class Report:
    """How one call was computed. Copy time, compute time and bytes are those of its whole batch."""

    device: str
    kernel: str
    batch_size: int
    queue_seconds: float
    copy_seconds: float
    compute_seconds: float
    device_bytes: int
    verification: Verification | None
    # Names the RPC in the server's log. Steps have the id of their stream.
    request_id: str = ""
    # Whether the server has been told to stop.
    draining: bool = False


@dataclass(frozen=True)
class DeviceInfo:
    """A device that the server computes on."""

    name: str
    description: str
    memory_bytes: int
    slots: int
    cache_bytes: int
    cache_bytes_used: int
    caches: int


@dataclass(frozen=True)
class Limits:
    """The most that the server accepts."""

    message_bytes: int
    request_bytes: int
    reply_bytes: int
    sequences: int
    compute_seconds: float
    queued_requests: int
    in_flight_bytes: int
    cache_idle_seconds: float
    kept_reply_bytes: int
    cache_host_bytes: int
    queue_seconds: float
    caches_per_caller: int
    cache_bytes_per_caller: int
    contexts_per_caller: int
    saved_bytes_per_caller: int


@dataclass(frozen=True)
class Tiers:
    """Where the pages go that do not fit on a device: each tier's size, and how much is taken."""

    spill_memory_bytes: int
    spill_memory_bytes_used: int
    spill_disk_bytes: int
    spill_disk_bytes_used: int


@dataclass(frozen=True)
class ServerInfo:
    """A server's release, devices, limits and tiers."""

    version: str
    devices: tuple[DeviceInfo, ...]
    limits: Limits
    tiers: Tiers


@dataclass(frozen=True)
class LayerInfo:
    """One layer of a cache: keys and values from `first_kept` to `length`, or a recurrent state."""

    recurrent: bool
    length: int
    first_kept: int
    dtype: DType
    heads: int
    key_size: int
    value_size: int
    # Whether each value is the start of its key.
    latent: bool = False


@dataclass(frozen=True)
class CacheInfo:
    """Where a cache lies and what it holds. `keep` and `layers` are by layer number."""

    address: str
    device: str
    keep: dict[int, int]
    layers: dict[int, LayerInfo]
    # 8, or None for as they are sent.
    key_bits: int | None = None
    value_bits: int | None = None


@dataclass(frozen=True)
class ContextInfo:
    """A saved context."""

    name: str
    # Empty if it has none.
    model: str
    # In tokens.
    length: int
    metadata: builtins.bytes
    # What it shares with other contexts included.
    bytes: int
    # By the server's clock, as time.time() counts.
    saved_at: float
    # Whether open_prefix matches it only whole.
    whole_only: bool


def context_info(reply: context_pb2.ContextInfo) -> ContextInfo:
    return _copy_fields(ContextInfo, reply)


def cache_info(reply: cache_pb2.CacheInfo, address: str) -> CacheInfo:
    keep = dict(zip(reply.keep_layers, reply.keep_tokens, strict=True))
    layers = {
        each.layer: _copy_fields(LayerInfo, each, dtype=NUMPY_DTYPES[each.dtype])
        for each in reply.layers
    }
    bits = reply.key_bits or None, reply.value_bits or None
    return CacheInfo(address, reply.device, keep, layers, *bits)


def server_info(reply: attnd_pb2.InfoReply) -> ServerInfo:
    devices = tuple(_copy_fields(DeviceInfo, device) for device in reply.devices)
    limits, tiers = _copy_fields(Limits, reply.limits), _copy_fields(Tiers, reply.tiers)
    return ServerInfo(reply.version, devices, limits, tiers)


def outcome(results: list[Any], reply: Reply, return_report: bool) -> Any:
    """What any operation returns: its one result, or a tuple with the report last if wanted."""
    header = reply.header
    verified = header.HasField("verification")
    check = _copy_fields(Verification, header.verification) if verified else None
    if return_report:
        report = _copy_fields(Report, header.stats, verification=check, request_id=reply.request_id)
        return (*results, report)
    if check and not check.passed:
        raise VerificationFailed(
            f"the result's relative error against float64 is {check.relative_error:.3g}"
            f", and the tolerance is {check.tolerance:.3g}; pass return_report=True "
            "to get the result and its error without this exception"
        )
    return results[0] if len(results) == 1 else tuple(results)


def _copy_fields(kind: type[T], message: Any, **given: Any) -> T:
    names = (name for name in kind.__annotations__ if name not in given)
    return kind(**{name: getattr(message, name) for name in names}, **given)
