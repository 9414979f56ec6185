"""A non-blocking lock that needs no release, which an interrupted call could miss."""

import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from attnd._errors import Aborted

T = TypeVar("T")


class TryLock:
    """Held by the first coroutine that tried to acquire it, until that ends in any way."""

    def __init__(self) -> None:
        self._claimants: dict[weakref.ref[Any], None] = {}

    def acquire(self, claimant: weakref.ref[Any]) -> bool:
        self._claimants[claimant] = None
        for earlier in self._claimants.copy():
            if earlier is claimant:
                break
            if getattr(earlier(), "cr_frame", None) is not None:
                return False
            self._claimants.pop(earlier, None)
        return True


def exclusively(
    locks: Sequence[TryLock], refusal: str, work: Callable[[], Coroutine[Any, Any, T]]
) -> Coroutine[Any, Any, T]:
    async def run() -> T:
        if not all(lock.acquire(claimant) for lock in locks):
            raise Aborted(refusal)
        return await work()

    coroutine = run()
    claimant = weakref.ref(coroutine)
    return coroutine
