"""Client for attnd, a gRPC service that runs attention kernels.

Each private folder imports only those before it: _tensors (callers' tensors and options),
_transport (channels, streams, shared memory, retries), _operations (requests and replies) and
_caches (numbered changes, contexts, export, sharding).
"""

import importlib
from typing import TYPE_CHECKING

from attnd import aio
from attnd._caches._export_format import serialize_export
from attnd._client import Cache, Client, ShardedCache
from attnd._errors import (
    Aborted,
    AlreadyExists,
    Cancelled,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    ServerError,
    Unauthenticated,
    Unavailable,
    VerificationFailed,
)
from attnd._operations._merge import merge
from attnd._operations._reports import (
    CacheInfo,
    ContextInfo,
    DeviceInfo,
    LayerInfo,
    Limits,
    Report,
    ServerInfo,
    Tiers,
    Verification,
)
from attnd._serve import serve
from attnd._transport._credentials import Tls

__all__ = [
    "Aborted",
    "AlreadyExists",
    "Cache",
    "CacheInfo",
    "Cancelled",
    "Client",
    "ContextInfo",
    "DataLoss",
    "DeadlineExceeded",
    "DeviceInfo",
    "Error",
    "FailedPrecondition",
    "InvalidArgument",
    "LayerInfo",
    "Limits",
    "NotFound",
    "PermissionDenied",
    "Report",
    "ResourceExhausted",
    "ServerError",
    "ServerInfo",
    "ShardedCache",
    "Tiers",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "Verification",
    "VerificationFailed",
    "aio",
    "merge",
    "serialize_export",
    "serve",
]

# Hidden from type checkers, to which it would make every misspelt name valid.
if not TYPE_CHECKING:

    def __getattr__(name):
        """The drop-ins import their libraries, so each waits until it is first used."""
        if name in ("torch", "transformers"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
