"""Client for attnd, a gRPC service that runs attention kernels."""

from attnd import aio
from attnd._client import Cache, Client, ShardedCache
from attnd._errors import (
    Aborted,
    AlreadyExists,
    Cancelled,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    ServerError,
    Unavailable,
    VerificationFailed,
)
from attnd._merge import merge
from attnd._reports import (
    CacheInfo,
    DeviceInfo,
    LayerInfo,
    Limits,
    Report,
    ServerInfo,
    Verification,
)

__all__ = [
    "Aborted",
    "AlreadyExists",
    "Cache",
    "CacheInfo",
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "DeviceInfo",
    "Error",
    "FailedPrecondition",
    "InvalidArgument",
    "LayerInfo",
    "Limits",
    "NotFound",
    "Report",
    "ResourceExhausted",
    "ServerError",
    "ServerInfo",
    "ShardedCache",
    "Unavailable",
    "Verification",
    "VerificationFailed",
    "aio",
    "merge",
]
