"""Streams of the Steps RPC, kept open from one call to the next."""

import contextvars
import queue
import threading
from functools import partial
from typing import Any

import grpc

from attnd import _errors
from attnd._transport._worker import Job, Task


class StreamLost(_errors.Unavailable):
    """A reused stream has ended. A new one may still work."""


def start_reader(read: Task, name: str) -> None:
    run = partial(contextvars.copy_context().run, read)
    threading.Thread(target=run, name=name, daemon=True).start()


class Stream:
    """Carries one job at a time, starting with the one that it is made for. Runs on the worker."""

    def __init__(self, method: Any, address: str, request_id: str, job: Job) -> None:
        self.request_id = request_id
        self.ended = False
        self._address = address
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.send = self._outbox.put
        self._lock = threading.Lock()
        self._job: Job | None = None
        self._call = method(iter(self._outbox.get, None))
        self.take(job)
        start_reader(self._read, "attnd-steps")

    def take(self, job: Job) -> bool:
        """If it is free, the next reply goes to `job`."""
        with self._lock:
            if self.ended or self._job:
                return False
            self._job, job.cancel = job, self._cancel
            return True

    def _cancel(self) -> None:
        self.ended = True
        self._call.cancel()

    def _read(self) -> None:
        failure: _errors.Error
        has_answered = False
        try:
            while True:
                if not self._finish(next(self._call)):
                    # An unsolicited reply: later ones could not be matched with their calls.
                    self._cancel()
                has_answered = True
        except StopIteration:
            failure = _errors.Unavailable(f"attnd at {self._address} ended the stream of steps")
        except grpc.RpcError as error:
            failure = _errors.from_rpc_error(error, self._address)
        except ValueError:
            # What grpcio raises for a read on a closed channel.
            failure = _errors.Cancelled("the client is closed")
        self.ended = True
        # Frees the thread in which grpcio waits for the next message.
        self.send(None)
        self._finish(StreamLost(*failure.args) if has_answered else failure)

    def _finish(self, outcome: bytes | Exception) -> bool:
        with self._lock:
            job, self._job = self._job, None
            if job:
                # Under the lock, so that the job cannot cancel the stream once another has it.
                job.finish(outcome)
        return job is not None
