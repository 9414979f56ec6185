"""The thread that starts all of this process's RPCs.

A caller's thread cannot. KeyboardInterrupt may hit it between any two instructions, which leaves
grpcio's locks held. So it only puts tasks on a queue and waits on another, each in one atomic step,
which the garbage collector may also take at any point. An open stream has a queue of its own.

gRPC survives a fork only if no RPC is open. So a fork waits for the jobs in flight, defers new
ones and closes every channel. Each process then connects again when it needs to.
"""

import _thread
import contextlib
import contextvars
import functools
import itertools
import os
import queue
import sched
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import grpc

Task: TypeAlias = Callable[[], object]

# The threads that the worker starts inherit this, and so do grpcio's.
_ON_WORKER = contextvars.ContextVar("attnd worker", default=False)
_IDLE_THREAD_SECONDS = 1


def start_thread(task: Task, name: str) -> threading.Thread:
    """For the worker and the threads that it has started."""
    run = functools.partial(contextvars.copy_context().run, task)
    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()
    return thread


class Job:
    """Something that the worker starts, and that ends once, with a result or an exception."""

    def __init__(self, start: Callable[["Job"], None], deliver: Callable[[Any], object]) -> None:
        self.start = start
        self._deliver: Callable[[Any], object] | None = deliver
        # `start` sets this to what makes the job end early.
        self.cancel: Task | None = None
        # Set by whoever has stopped waiting for it.
        self.abandoned = False

    def finish(self, outcome: Any) -> None:
        # Whatever still holds the job must not keep its outcome alive, which may be a cache.
        deliver, self._deliver, self.cancel = self._deliver, None, None
        WORKER.in_flight.discard(self)
        if deliver and not self.abandoned:
            deliver(outcome)

    def is_finished(self) -> bool:
        return self._deliver is None

    def stop(self) -> None:
        if cancel := self.cancel:
            cancel()


def run_in_threads(tasks: Sequence[Task], count: int, job: Job) -> None:
    """Starts a job that ends with the first failure, or with None."""
    failures: list[Exception] = []
    ended = itertools.count(1)

    def work(share: int) -> None:
        # Consecutive tasks, since threads that touch one new page would wait for each other.
        try:
            for task in tasks[len(tasks) * share // count : len(tasks) * (share + 1) // count]:
                if not job.abandoned:
                    task()
        except Exception as failure:
            failures.append(failure)
        if next(ended) == count:
            job.finish(failures[0] if failures else None)

    for share in range(count):
        try:
            inbox = WORKER.idle_threads.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            start_thread(functools.partial(_run_tasks, inbox), "attnd-copies")
        inbox.put(functools.partial(work, share))


def _run_tasks(inbox: queue.SimpleQueue[Task]) -> None:
    """Starting a thread takes as long as copying a megabyte, so this one stays for a while."""
    idle = WORKER.idle_threads
    while True:
        try:
            inbox.get(timeout=_IDLE_THREAD_SECONDS)()
            idle.append(inbox)
        except queue.Empty:
            # If it is not there, the worker has just taken it.
            with contextlib.suppress(ValueError):
                idle.remove(inbox)
                return


class _Finalizer(weakref.ref[Any]):
    """A weak reference that is also a task, so that its callback can be the queue's own put()."""

    task: Task

    def __call__(self) -> None:
        WORKER.finalizers.discard(self)
        self.task()


class Worker:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(
            before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._reset
        )

    def _reset(self) -> None:
        self.in_flight: set[Job] = set()
        # What closes each address's channels.
        self.closers: set[Task] = set()
        self.finalizers: set[_Finalizer] = set()
        # The inbox of each thread that run_in_threads can use again. Whoever removes one owns it.
        self.idle_threads: list[queue.SimpleQueue[Task]] = []
        self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._timers = sched.scheduler(delayfunc=lambda _: None)
        self._deferred: list[Job] = []
        # Held by the worker's thread, or through a fork by the thread that forks.
        self._running = threading.Lock()
        # The threads that are forking, and whether each has that lock.
        self._forks: dict[int, bool] = {}

    def submit(self, task: Task) -> None:
        self._tasks.put(task)
        if not self._running.locked():
            # Thread.start() waits on a Condition, so it too must not be interrupted.
            thread = functools.partial(
                threading.Thread, target=self._run, name="attnd", daemon=True
            )
            _thread.start_new_thread(lambda: thread().start(), ())

    def later(self, seconds: float, task: Task) -> None:
        self.submit(lambda: self._timers.enter(seconds, 0, task))

    def when_collected(self, owner: object, task: Task) -> None:
        """Ctrl-C could abort a weakref.finalize. This runs no Python on the collecting thread."""
        finalizer = _Finalizer(owner, self._tasks.put)
        finalizer.task = task
        self.finalizers.add(finalizer)

    def start(self, job: Job) -> None:
        self.submit(functools.partial(self._start, job))

    @property
    def is_forking(self) -> bool:
        """If so, jobs must go through start(), which defers them."""
        return bool(self._forks)

    @staticmethod
    def is_current() -> bool:
        """Whether waiting for a job would deadlock, as in a __del__ that runs on these threads."""
        return _ON_WORKER.get()

    def _start(self, job: Job) -> None:
        if self._forks:
            self._deferred.append(job)
        elif not job.abandoned:
            self.in_flight.add(job)
            try:
                job.start(job)
            except Exception as failure:
                job.finish(failure)

    def _run(self) -> None:
        if not self._running.acquire(blocking=False):
            return
        _ON_WORKER.set(True)
        try:
            deferred, self._deferred = self._deferred, []
            for job in deferred:
                self._start(job)
            while not self._forks or self.in_flight:
                self._run_one()
            while self.closers:
                self.closers.pop()()
        finally:
            self._running.release()

    def _run_one(self) -> None:
        try:
            seconds = self._timers.run(blocking=False)
            with contextlib.suppress(queue.Empty):
                # A job that ends does not wake this thread, so a fork polls for that.
                self._tasks.get(timeout=0.001 if self._forks else seconds)()
        except Exception:
            traceback.print_exc()

    def _before_fork(self) -> None:
        if (thread := threading.get_ident()) not in self._forks:
            self._forks[thread] = False
            if not self._running.acquire(blocking=False):
                self._tasks.put(lambda: None)
                self._running.acquire()
            self._forks[thread] = True

    def _after_fork(self) -> None:
        if self._forks.pop(threading.get_ident(), False):
            self._running.release()
        if self._deferred or self.finalizers or not (self._tasks.empty() and self._timers.empty()):
            self.submit(lambda: None)


WORKER = Worker()


@functools.cache
def prepare_grpc_for_forks() -> grpc.Channel:
    """Call before the first channel. Keeps an unconnected one for the life of the process."""
    # gRPC shuts down in the background when its last channel closes, and a fork meanwhile hangs.
    anchor = grpc.insecure_channel("unix:unused")
    # With GRPC_ENABLE_FORK_SUPPORT, that has registered a hook which stops the threads that end
    # our jobs. The hook that was registered last runs first.
    os.register_at_fork(before=WORKER._before_fork)
    return anchor
