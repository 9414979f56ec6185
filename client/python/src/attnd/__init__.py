"""Client for attnd, a gRPC service that runs attention kernels."""

from attnd import aio
from attnd._client import Client
from attnd._errors import (
    Cancelled,
    DeadlineExceeded,
    Error,
    InvalidArgument,
    ResourceExhausted,
    ServerError,
    Unavailable,
    VerificationFailed,
)
from attnd._reports import DeviceInfo, Limits, Report, ServerInfo, Verification

__all__ = [
    "Cancelled",
    "Client",
    "DeadlineExceeded",
    "DeviceInfo",
    "Error",
    "InvalidArgument",
    "Limits",
    "Report",
    "ResourceExhausted",
    "ServerError",
    "ServerInfo",
    "Unavailable",
    "Verification",
    "VerificationFailed",
    "aio",
]
