"""The blocking client."""

from collections.abc import Callable
from typing import Any, Self

from attnd import _reports, _values
from attnd._operations import Operations, info_exchange
from attnd._transport import Exchange


class Client(Operations[Any]):
    """A connection to an attnd server. Any number of threads may share one."""

    def info(self, *, timeout: float | None = None) -> _reports.ServerInfo:
        """The server's version, devices and limits."""
        info: _reports.ServerInfo = self._call(info_exchange, timeout)
        return info

    def close(self) -> None:
        """Drops the connection. Calls under way, and later ones, raise Cancelled."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, prepare: Callable[[], Exchange], timeout: float | None) -> Any:
        return self._transport.run(prepare(), _values.timeout_seconds(timeout))
