"""Where a cache is, which changes when its server hands it over to another."""

from dataclasses import dataclass

from attnd._transport._rpc import Transport


@dataclass(eq=False, slots=True)
class Home:
    """A cache and its forks share one."""

    # Names one run of one server.
    server: bytes
    transport: Transport
    # Whether that has said that it is stopping.
    draining: bool = False
