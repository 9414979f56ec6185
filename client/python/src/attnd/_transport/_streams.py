"""Streams of the Steps RPC, kept open from one call to the next.

A step passes through no thread but grpcio's own two: the one that takes a stream's requests gets it
straight from the caller, and the one that receives the reply gives it straight back.
"""

import queue
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc

from attnd import _errors
from attnd._transport._worker import WORKER, Job

# In a stream's slot once it takes no more jobs.
_ENDED = object()


class NotSent(Exception):
    """The call cannot travel this way just now. The server has seen nothing of it."""


class StreamLost(_errors.Unavailable):
    """The call's stream has ended, for a reason that another way to travel may not meet."""


class Stream:
    """Carries one job at a time."""

    def __init__(
        self, bind: Callable[..., Any], options: Any, address: str, request_id: str, job: Job
    ) -> None:
        """Runs on the worker. `bind` makes the method, given a response_deserializer."""
        self.request_id = request_id
        self.ended = False
        self._address = address
        self._has_answered = False
        self._outbox: queue.SimpleQueue[tuple[Job, bytes] | None] = queue.SimpleQueue()
        # Key 0 has the job. A caller's thread may be interrupted at any point, so it takes the slot
        # with one setdefault() and never takes the lock.
        self._slot: dict[int, Any] = {0: job}
        self._lock = threading.Lock()
        self._call = bind(response_deserializer=self._on_reply)(self._messages(), **options)
        job.cancel = partial(self._cancel, job)
        self._call.add_done_callback(self._on_end)

    def send(self, job: Job, message: bytes) -> None:
        """For the job that has the slot, as the one that the stream was made for does at first."""
        self._outbox.put((job, message))

    def offer(self, job: Job, message: bytes) -> bool:
        """Sends the message, if the stream is free. Any thread may call this."""
        if self._slot:
            return False
        job.cancel = partial(self._cancel, job)
        if self._slot.setdefault(0, job) is not job:
            return False
        self.send(job, message)
        return True

    def _messages(self) -> Iterator[bytes]:
        while message := self._next_message():
            yield message
            try:
                # Only asks for the reply, which _on_reply has passed on by the time this returns.
                next(self._call)
            except (StopIteration, grpc.RpcError, ValueError):
                # ValueError is what grpcio raises for a read on a closed channel.
                return

    def _next_message(self) -> bytes:
        if (item := self._outbox.get()) is None:
            return b""
        job, message = item
        with self._lock:
            if self._slot.get(0) is job:
                WORKER.in_flight.add(job)
        return message

    def _cancel(self, job: Job) -> None:
        with self._lock:
            if self._slot.get(0) is not job:
                return
            self.ended = True
        self._call.cancel()

    def _on_reply(self, message: bytes) -> bool:
        with self._lock:
            self._has_answered = True
            if not self.ended:
                self._slot.pop(0).finish(message)
        return True

    def _on_end(self, call: Any) -> None:
        failure: _errors.Error
        if call.code() == grpc.StatusCode.OK:
            failure = _errors.Unavailable(f"attnd at {self._address} ended the stream of steps")
        else:
            failure = _errors.from_rpc_error(call, self._address)
        with self._lock:
            self.ended = True
            if (job := self._slot.setdefault(0, _ENDED)) is not _ENDED:
                self._slot[0] = _ENDED
                job.finish(StreamLost(*failure.args) if self._has_answered else failure)
        # Frees the thread in which grpcio waits for the next message.
        self._outbox.put(None)
