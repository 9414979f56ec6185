"""A forward pass, or another change to a cache, is atomic.

Attention layers roll back by truncating. A state on the server, and a sliding layer in a pass of
more than SLACK tokens, roll back to a fork that is kept during the pass. A state in the client
rolls back to a copy.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from attnd import _errors
from attnd._caches._cache_calls import DISCARD_SECONDS
from attnd.transformers._layer import ServerLayer
from attnd.transformers._rows import Rows, Undo

T = TypeVar("T")


# Not recursive, so that torch.compile still takes what `action` calls.
@torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
def atomically(rows: Sequence[Rows], owners: Sequence[Any], action: Callable[[], T]) -> T:
    """If `action` fails, `rows` are as they were, and so are `owners`: caches, or modules."""
    transaction = _begin(rows)
    if transaction is None:
        return action()
    try:
        transaction.save(owners)
        result = action()
        # No call to the server follows: an interrupt in one would fail a pass that has committed.
        # The forks that were kept for undoing go with this frame, and are freed in the background.
        transaction.end()
        return result
    except BaseException as failure:
        # Before any call, so that if undoing is interrupted too, the next use finishes it.
        transaction.failed = True
        transaction.abort(failure)
        raise


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin(rows: Sequence[Rows]) -> "Transaction | None":
    """None within a transaction of these rows, as when a model calls its decoder."""
    for each in rows:
        each.check_usable()
    new = [each for each in rows if each.transaction is None]
    return Transaction(new) if new else None


class Transaction:
    def __init__(self, rows: list[Rows]) -> None:
        self.thread = threading.get_ident()
        self.failed = False
        self.undos: dict[Rows, Undo] = {}
        self._rows = rows
        self._attributes: list[tuple[object, dict[str, Any]]] = []

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def save(self, owners: Sequence[Any]) -> None:
        for rows in self._rows:
            rows.join(self)
        layers = [layer for owner in owners for layer in vars(owner).get("layers", ())]
        self._attributes = [(x, _snapshot(x)) for x in (*owners, *layers)]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def end(self) -> None:
        for rows in self._rows:
            if rows.transaction is self:
                rows.transaction = None

    def undo(self) -> None:
        """Changes only the client, and can be repeated. The server follows at its next call."""
        for owner, attributes in self._attributes:
            vars(owner).update(attributes)
        for rows, undo in self.undos.items():
            rows.set_state(undo.state)
        self.end()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def abort(self, failure: BaseException) -> None:
        self.undo()
        # The half-made pass may be what fills the pool. But nobody should wait again for a server
        # that is not answering, or after Ctrl-C.
        silent = isinstance(failure, _errors.Unavailable | _errors.DeadlineExceeded)
        for rows in self.undos if isinstance(failure, Exception) and not silent else ():
            with contextlib.suppress(_errors.Error):
                rows.sync(DISCARD_SECONDS)


def _snapshot(owner: object) -> dict[str, Any]:
    if isinstance(owner, ServerLayer):
        return vars(owner).copy()
    if isinstance(owner, torch.nn.Module):
        return {name: x for name, x in vars(owner).items() if not name.startswith("_")}
    return {name: _copy(x, name) for name, x in vars(owner).items()}


def _copy(value: Any, name: object = None) -> Any:
    """Transformers writes into states and counts, but replaces keys, values and lists' items."""
    if isinstance(value, dict):
        return {key: _copy(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return value.copy()
    if isinstance(value, torch.Tensor) and name not in ("keys", "values"):
        return value.clone()
    return value
