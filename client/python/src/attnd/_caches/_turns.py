"""One call at a time, with no lock that an interrupted call could fail to release."""

import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from attnd._errors import Aborted

T = TypeVar("T")


class Turn:
    """Belongs to the first coroutine that asked for it and has not ended, however it ends."""

    def __init__(self) -> None:
        self._askers: dict[weakref.ref[Any], None] = {}

    def take(self, asker: weakref.ref[Any]) -> bool:
        self._askers[asker] = None
        for earlier in self._askers.copy():
            if earlier is asker:
                break
            if getattr(earlier(), "cr_frame", None) is not None:
                return False
            self._askers.pop(earlier, None)
        return True


def in_turn(
    turns: Sequence[Turn], refusal: str, work: Callable[[], Coroutine[Any, Any, T]]
) -> Coroutine[Any, Any, T]:
    async def run() -> T:
        if not all(turn.take(asker) for turn in turns):
            raise Aborted(refusal)
        return await work()

    coroutine = run()
    asker = weakref.ref(coroutine)
    return coroutine
