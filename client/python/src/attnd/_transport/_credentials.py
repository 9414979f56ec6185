"""Reads tokens and certificates. No error quotes a token or a file's contents."""

import codecs
import os
import re
import ssl
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc

from attnd._errors import InvalidArgument

FilePath: TypeAlias = str | os.PathLike[str]

_MAX_FILE_BYTES = 1 << 20
# gRPC starts to refuse calls at 8 KiB of metadata.
_MAX_TOKEN_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class Tls:
    """How a client uses TLS. The files are PEM, and are read when the client is made.

    Attributes:
        ca_file: The authorities to trust. Default: gRPC's.
        cert_file, key_file: The client's own certificate and key, for mutual TLS.
        server_name: What every server's certificate must be valid for. Default: the host that is
            called, which for a list is the first.
    """

    ca_file: FilePath | None = None
    cert_file: FilePath | None = None
    key_file: FilePath | None = None
    server_name: str | None = None


def channel_credentials(tls: Tls) -> grpc.ChannelCredentials:
    """Given files that it cannot use, gRPC only logs, and then fails to connect."""
    roots = None if tls.ca_file is None else _read_certificates("CA", tls.ca_file)[1]
    if tls.cert_file is None and tls.key_file is None:
        return grpc.ssl_channel_credentials(roots)
    if tls.cert_file is None or tls.key_file is None:
        raise InvalidArgument("mutual TLS needs both a certificate file and a key file")
    chain_name, chain = _read_certificates("certificate", tls.cert_file)
    key_name, key = _read_text("key", tls.key_file)
    if re.search(b"(BEGIN |4,)ENCRYPTED", key):
        raise InvalidArgument(f"{key_name} has a passphrase, which gRPC cannot take")
    if b"PRIVATE KEY-----" not in key:
        raise InvalidArgument(f"{key_name} holds no PRIVATE KEY in PEM form")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(tls.cert_file, tls.key_file, "")
    except ssl.SSLError as error:
        # It reads the files itself, so any other complaint may be about their encoding.
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InvalidArgument(f"{key_name} does not belong to {chain_name}") from None
    return grpc.ssl_channel_credentials(roots, key, chain)


def authorization(token: Any) -> str:
    """The value of the `authorization` header."""
    if not isinstance(token, str):
        raise InvalidArgument(f"token is a {type(token).__name__}, but must be a string")
    return _bearer("the token", token.encode(errors="surrogatepass"))


def authorization_from_file(path: Any) -> str:
    return _bearer(*_read_text("token", path))


def _bearer(name: str, text: bytes) -> str:
    token = text.strip()
    if len(token) > _MAX_TOKEN_BYTES or not re.fullmatch(b"[!-~]+", token):
        raise InvalidArgument(
            f"{name} must be one word of 1 to {_MAX_TOKEN_BYTES} printable ASCII characters"
        )
    return f"Bearer {token.decode()}"


def _read_certificates(role: str, path: Any) -> tuple[str, bytes]:
    name, text = _read_text(role, path)
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=text.decode("ascii", "ignore"))
    except (ssl.SSLError, ValueError):
        raise InvalidArgument(f"{name} holds no CERTIFICATE in PEM form") from None
    return name, text


def _read_text(role: str, path: Any) -> tuple[str, bytes]:
    """The file's name for errors, and its ASCII, however an editor or PowerShell has saved it."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgument(f"the {role} file is a {type(path).__name__}, but must be a path")
    if "-----BEGIN" in str(path):
        raise InvalidArgument(f"the {role} file is given as PEM text, but must be a path")
    name = f"the {role} file {os.fspath(path)!r}"
    try:
        with open(path, "rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidArgument(f"{name} cannot be read: {error.strerror}") from None
    if len(text) > _MAX_FILE_BYTES:
        raise InvalidArgument(f"{name} is over 1 MiB")
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return name, text[2:].replace(b"\0", b"")
    return name, text.removeprefix(codecs.BOM_UTF8)
