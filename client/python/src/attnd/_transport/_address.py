"""What callers write as an address, in gRPC's terms."""

import os
import socket
from dataclasses import dataclass
from typing import Any

from attnd._errors import InvalidArgument
from attnd._tensors import _values

DEFAULT_ADDRESS = "127.0.0.1:50051"


@dataclass(frozen=True)
class Destination:
    target: str
    # The HTTP/2 authority, where gRPC's default would be wrong.
    authority: str = ""
    # Whether each of its addresses may be a different server.
    balanced: bool = False


def default_address() -> str:
    return os.environ.get("ATTND_ADDRESS") or DEFAULT_ADDRESS


def read(address: Any) -> str:
    """A client's argument as one string."""
    if address is None:
        return default_address()
    entries = address if _values.is_sequence(address) else [address]
    if not entries or not all(isinstance(entry, str) and entry for entry in entries):
        raise _values.refusal(
            "address", address, f'a string such as "{DEFAULT_ADDRESS}", or a list of them'
        )
    return ",".join(entries)


def parse(address: str) -> Destination:
    """gRPC takes only IP addresses in a list, so this looks a list's names up."""
    if address.startswith(("unix:", "unix-abstract:")):
        return Destination(address)
    entries = [entry.strip() for entry in address.split(",")]
    if len(entries) == 1:
        return Destination(address, balanced=True)
    replicas = [_look_up(entry) for entry in entries]
    if any(":" in ip for ip, _ in replicas):
        mapped = [(ip if ":" in ip else f"::ffff:{ip}", port) for ip, port in replicas]
        target = "ipv6:" + ",".join(f"[{ip}]:{port}" for ip, port in mapped)
    else:
        target = "ipv4:" + ",".join(f"{ip}:{port}" for ip, port in replicas)
    return Destination(target, entries[0], balanced=True)


def _look_up(entry: str) -> tuple[str, int]:
    host, _, port = entry.rpartition(":")
    if not (host and port.isdecimal() and 1 <= int(port) <= 65535):
        raise InvalidArgument(f"the address lists {entry!r}, but each entry must be HOST:PORT")
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(
            f"the address lists {entry!r}, whose host cannot be looked up: {error}"
        ) from None
    # One address an entry balances the load evenly. Servers listen on IPv4 more often than on IPv6.
    *_, (ip, *_) = min(found, key=lambda each: each[0] != socket.AF_INET)
    return str(ip), int(port)
