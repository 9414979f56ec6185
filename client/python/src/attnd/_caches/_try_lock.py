"""A non-blocking lock that needs no release, which an interrupted call could miss."""

import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from attnd._errors import Aborted

T = TypeVar("T")


class TryLock:
    """Held by the first coroutine that tried to acquire it, until that ends in any way."""

    def __init__(self) -> None:
        # In the order in which they tried.
        self.claimants: list[weakref.ref[Any]] = []


def _acquire_all(locks: Sequence[TryLock], claimant: weakref.ref[Any]) -> bool:
    # The caches of a batch have usually had the same claimant last.
    ended = None
    for lock in locks:
        claimants = lock.claimants
        claimants.append(claimant)
        while (first := claimants[0]) is not claimant:
            if first is not ended and getattr(first(), "cr_frame", None) is not None:
                return False
            try:  # noqa: SIM105
                claimants.remove(ended := first)
            except ValueError:
                # Another thread has just done so.
                pass
    return True


def exclusively(
    locks: Sequence[TryLock], refusal: str, work: Callable[[], Coroutine[Any, Any, T]]
) -> Coroutine[Any, Any, T]:
    async def run() -> T:
        if not _acquire_all(locks, claimant):
            raise Aborted(refusal)
        return await work()

    coroutine = run()
    claimant = weakref.ref(coroutine)
    return coroutine
