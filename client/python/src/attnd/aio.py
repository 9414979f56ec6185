"""The client for asyncio."""

from collections.abc import Callable, Coroutine
from typing import Any, Self

from attnd import _values
from attnd._operations import Operations, info_exchange
from attnd._reports import ServerInfo
from attnd._transport import Exchange

__all__ = ["Client"]


class Client(Operations[Coroutine[Any, Any, Any]]):
    """attnd.Client with `await`. Cancelling a task cancels its call on the server."""

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        """The server's version, devices and limits."""
        info: ServerInfo = await self._call(info_exchange, timeout)
        return info

    async def close(self) -> None:
        """Drops the connection. Calls under way, and later ones, raise Cancelled."""
        self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, prepare: Callable[[], Exchange], timeout: float | None) -> Any:
        return await self._transport.run_async(prepare(), _values.timeout_seconds(timeout))
