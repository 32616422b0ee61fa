"""Jobs that get ready all at once, a process each, and then have the machine one after another."""

import contextlib
import fcntl
import multiprocessing
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

# A job gets ready, calls its argument to wait for its turn, and then yields its results so far.
Job = Callable[[Callable[[], None]], Iterator[Any]]


class Outcome(NamedTuple):
    name: str
    result: Any  # the last that the job yielded, or None
    failure: str | None


def take_turns(jobs: Mapping[str, Job], timeout: float) -> Generator[Outcome, None, None]:
    """In the jobs' order. `timeout` is in seconds, for getting ready and again for each turn."""
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, job in jobs.items():
            workers[name] = _Worker(job)
            stack.callback(workers[name].stop)
        deadline = time.monotonic() + timeout
        for worker in workers.values():
            worker.listen(deadline)
        for name, worker in workers.items():
            worker.take_turn(time.monotonic() + timeout)
            yield Outcome(name, worker.result, worker.failure)


def one_by_one(jobs: Mapping[str, Job]) -> Generator[Outcome, None, None]:
    """The same in this process, for jobs that are ready sooner than a process starts."""
    for name, job in jobs.items():
        *_, last = job(lambda: None)
        yield Outcome(name, last, None)


@contextlib.contextmanager
def locked(file: Path) -> Iterator[None]:
    """Unlike multiprocessing's locks, this one is released when its holder is killed."""
    with file.open("w") as opened:
        fcntl.flock(opened, fcntl.LOCK_EX)
        yield


class _Worker:
    def __init__(self, job: Job) -> None:
        self.result: Any = None
        self.failure: str | None = None
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(
            target=_serve, args=(job, theirs)
        )
        self._process.start()
        theirs.close()

    def listen(self, deadline: float) -> None:
        """Until the job waits for its turn, or is over."""
        try:
            while self._connection.poll(max(0.0, deadline - time.monotonic())):
                kind, value = self._connection.recv()
                if kind == "ready":
                    return
                if kind == "over":
                    self.failure = value
                    break
                self.result = value
            else:
                self.failure = "it ran out of time"
        except (EOFError, ConnectionError):
            self._process.join(timeout=5)
            self.failure = f"its process ended with status {self._process.exitcode}"
        self.stop()

    def take_turn(self, deadline: float) -> None:
        if not self._connection.closed:
            with contextlib.suppress(ConnectionError):  # `listen` will tell how it ended
                self._connection.send(None)
            self.listen(deadline)

    def stop(self) -> None:
        """By a signal, since NCCL's own shutdown can hang after a fault or a graph's capture."""
        self._process.kill()
        self._process.join()
        self._connection.close()


def _serve(job: Job, connection: Connection) -> None:
    def wait_for_turn() -> None:
        connection.send(("ready", None))
        connection.recv()

    try:
        for result in job(wait_for_turn):
            connection.send(("result", result))
    except Exception as error:
        traceback.print_exc()
        connection.send(("over", repr(error)))
    else:
        connection.send(("over", None))
