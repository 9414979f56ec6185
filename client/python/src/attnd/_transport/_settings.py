"""A client's options, completed from the environment and checked, with their files read."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from attnd._errors import InvalidArgument
from attnd._tensors import _values
from attnd._transport import _address, _credentials
from attnd._transport._credentials import Tls

SOCKET_SUFFIX = ".regions"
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
    "ATTND_CLIENT_SHARED_MEMORY",
)


class Settings:
    def __init__(self, given: Mapping[str, Any]) -> None:
        """Takes Client's arguments by name."""
        self.address, tls = _address.read(given["address"]), _choose_tls(given["tls"])
        attempts, timeout, path = given["attempts"], given["timeout"], given["shared_memory"]
        if attempts is None:
            attempts = _positive_variable("ATTND_CLIENT_ATTEMPTS", int) or _DEFAULT_ATTEMPTS
        if timeout is None:
            timeout = _positive_variable("ATTND_CLIENT_TIMEOUT", float)
        self.server_name = name = (tls and tls.server_name) or ""
        if not isinstance(name, str) or not re.fullmatch("[!-~]*", name):
            raise _values.refusal("the server name", name, "a host's name or address")
        if not isinstance(path, str | os.PathLike | None):
            raise _values.refusal("shared_memory", path, "the path of the server's socket")
        self.destination = _address.parse(self.address)
        self.connections = _values.int32("connections", given["connections"], minimum=1)
        self.attempts = _values.int32("attempts", attempts, minimum=1)
        self.timeout = _values.timeout_seconds(timeout)
        # None is plaintext.
        self.credentials = _credentials.channel_credentials(tls) if tls else None
        # The path of the server's socket for it, or empty.
        self.shared_memory = _find_socket(self.address) if path is None else os.fsdecode(path)
        # What every RPC carries.
        self.metadata = _choose_metadata(given["token"], given["token_file"])


def _find_socket(address: str) -> str:
    """The one that attnd.serve() has put beside its server's address, or else the variable's."""
    if address.startswith("unix:") and os.path.exists(beside := address[5:] + SOCKET_SUFFIX):
        return beside
    return os.environ.get("ATTND_CLIENT_SHARED_MEMORY", "")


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
