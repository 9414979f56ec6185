"""Watching for a step's answer, since a thread that sleeps wakes late and with cold caches."""

import ctypes
import time
from collections.abc import Callable

SECONDS = 0.002

# Lets other threads have the GIL and the core. os.sched_yield keeps the GIL in older Pythons.
_yield = ctypes.CDLL(None).sched_yield
# Until when some thread is spinning. A second one would only compete with it for the GIL.
_taken_until = 0.0


def until(is_done: Callable[[], bool]) -> bool:
    """Whether it is done. Gives up after SECONDS, or at once if another thread is spinning."""
    global _taken_until
    if (now := time.monotonic()) >= _taken_until:
        end = _taken_until = now + SECONDS
        while not is_done() and time.monotonic() < end:
            _yield()
        _taken_until = 0.0
    return is_done()
