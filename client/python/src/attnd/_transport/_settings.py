"""A client's options, completed from the environment and checked, with their files read."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from attnd._errors import InvalidArgument
from attnd._tensors import _values
from attnd._transport import _address, _credentials
from attnd._transport._credentials import Tls

_DEFAULT_ATTEMPTS = 12
_TLS_VARIABLES = {
    "ca_file": "ATTND_CLIENT_TLS_CA",
    "cert_file": "ATTND_CLIENT_TLS_CERT",
    "key_file": "ATTND_CLIENT_TLS_KEY",
    "server_name": "ATTND_CLIENT_TLS_SERVER_NAME",
}
VARIABLES = (
    *_TLS_VARIABLES.values(),
    "ATTND_CLIENT_TLS",
    "ATTND_CLIENT_TOKEN",
    "ATTND_CLIENT_TOKEN_FILE",
    "ATTND_CLIENT_ATTEMPTS",
    "ATTND_CLIENT_TIMEOUT",
)


@dataclass(frozen=True)
class Settings:
    address: str
    destination: _address.Destination
    connections: int
    attempts: int
    timeout: float | None
    # None is plaintext.
    credentials: grpc.ChannelCredentials | None
    server_name: str
    # The path of the server's socket for it, or empty.
    shared_memory: str
    # What every RPC carries.
    metadata: tuple[tuple[str, str], ...] = field(repr=False)


def read(
    address: Any,
    *,
    connections: Any,
    tls: Any,
    token: Any,
    token_file: Any,
    attempts: Any,
    timeout: Any,
    shared_memory: Any,
) -> Settings:
    address, tls = _address.read(address), _choose_tls(tls)
    if attempts is None:
        attempts = _positive_variable("ATTND_CLIENT_ATTEMPTS", int) or _DEFAULT_ATTEMPTS
    if timeout is None:
        timeout = _positive_variable("ATTND_CLIENT_TIMEOUT", float)
    server_name = (tls and tls.server_name) or ""
    if not isinstance(server_name, str) or not re.fullmatch("[!-~]*", server_name):
        raise _values.refusal("the server name", server_name, "a host's name or address")
    if not isinstance(shared_memory, str | os.PathLike | None):
        raise _values.refusal("shared_memory", shared_memory, "the path of the server's socket")
    return Settings(
        address,
        _address.parse(address),
        _values.int32("connections", connections, least=1),
        _values.int32("attempts", attempts, least=1),
        _values.timeout_seconds(timeout),
        tls and _credentials.channel_credentials(tls),
        server_name,
        os.fsdecode(shared_memory or ""),
        _choose_metadata(token, token_file),
    )


def _choose_tls(tls: Any) -> Tls | None:
    if isinstance(tls, bool):
        return Tls() if tls else None
    if isinstance(tls, Tls):
        return tls
    if tls is not None:
        raise InvalidArgument(f"tls is a {type(tls).__name__}, but must be a bool or an attnd.Tls")
    given = {key: text for key, name in _TLS_VARIABLES.items() if (text := os.environ.get(name))}
    wanted = os.environ.get("ATTND_CLIENT_TLS") or ("1" if given else "0")
    if wanted not in ("0", "1"):
        raise _values.refusal("ATTND_CLIENT_TLS", wanted, "0 or 1")
    return Tls(**given) if wanted == "1" else None


def _choose_metadata(token: Any, file: Any) -> tuple[tuple[str, str], ...]:
    if token is None and file is None:
        token = os.environ.get("ATTND_CLIENT_TOKEN")
        file = os.environ.get("ATTND_CLIENT_TOKEN_FILE") or None
    if token in (None, ""):
        header = None if file is None else _credentials.authorization_from_file(file)
    elif file is None:
        header = _credentials.authorization(token)
    else:
        raise InvalidArgument("there is both a token and a token file; give one of them")
    # Not as call credentials, which gRPC refuses on the plaintext hop to a proxy that adds the TLS.
    return () if header is None else (("authorization", header),)


def _positive_variable(name: str, kind: Callable[[str], float]) -> float | None:
    if not (text := os.environ.get(name)):
        return None
    try:
        if (number := kind(text)) > 0:
            return number
    except ValueError:
        pass
    raise _values.refusal(name, text, "a whole number from 1" if kind is int else "above 0")
