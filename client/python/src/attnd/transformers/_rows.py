"""The server's caches for a batch: one for each row."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from attnd import _errors
from attnd._client import Cache, Client
from attnd.transformers import _server


class Rows:
    """Opened by the first step, which tells the batch size."""

    def __init__(self, keep: dict[int, int]) -> None:
        # For the layers with a window, how many keys stay. It can change until the first step.
        self.keep = keep
        self.caches: list[Cache] = []
        self._client: Client | None = None
        self._closed = False
        self._failure: str | None = None

    @contextlib.contextmanager
    def step(self, batch: int) -> Iterator[tuple[Client, list[Cache]]]:
        self.check_usable()
        if self._client is None:
            client = _server.client()
            with contextlib.ExitStack() as opened:
                self.caches = [
                    opened.enter_context(client.cache(keep=self.keep)) for _ in range(batch)
                ]
                opened.pop_all()
            self._client = client
        if batch != len(self.caches):
            raise _errors.InvalidArgument(
                f"the batch size is {batch}, but the cache holds {len(self.caches)} rows; reset() "
                "it, or use batch_repeat_interleave() or batch_select_indices()"
            )
        try:
            yield self._client, self.caches
        except BaseException as failure:
            self._failure = repr(failure)
            raise

    def select(self, indices: Sequence[int]) -> None:
        """Row i becomes what row indices[i] was. A row that is wanted twice is forked."""
        self.check_usable()
        unclaimed = dict(enumerate(self.caches))
        with contextlib.ExitStack() as forks:
            chosen = [
                unclaimed.pop(i) if i in unclaimed else forks.enter_context(self.caches[i].fork())
                for i in indices
            ]
            forks.pop_all()
        self.caches = chosen
        _discard(list(unclaimed.values()))

    def close(self) -> None:
        self._closed = True
        caches, self.caches = self.caches, []
        _discard(caches)

    def check_usable(self) -> None:
        if self._closed:
            raise _errors.NotFound("the cache is closed")
        if self._failure:
            raise _errors.FailedPrecondition(
                f"a step failed with {self._failure}, so the cache's layers may hold different "
                "tokens; reset() it"
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rows":
        self.check_usable()
        copy = Rows(dict(self.keep))
        with contextlib.ExitStack() as forks:
            copy.caches = [forks.enter_context(cache.fork()) for cache in self.caches]
            forks.pop_all()
        copy._client = self._client
        return copy


def _discard(caches: list[Cache]) -> None:
    """As at the end of a `with`, a cache that cannot be reached is left to expire."""
    for cache in caches:
        cache.__exit__()
