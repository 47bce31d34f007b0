"""Spreading independent jobs over the machine's cores."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context, parent_process
from typing import Any, TypeVar

from joblib import cpu_count

from maekit.common.errors import MaekitError

Job = TypeVar("Job")
Result = TypeVar("Result")
_work: Any = None


def parallel_map(work: Callable[[Job], Result], jobs: Sequence[Job], workers: int | None = None) -> Iterator[Result]:
    """Results in the order of the jobs. `work` reaches each process once, so it may be large."""
    workers = min(len(jobs), cpu_count() if workers is None else workers)
    if workers <= 1:
        yield from map(work, jobs)
        return
    context = get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(work,))
    try:
        yield from pool.map(_do, jobs)
    except BrokenProcessPool:
        raise MaekitError(
            "A worker process died, most likely out of memory. Run the same command with fewer --workers."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Any) -> None:
    global _work
    _work = work
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := parent_process():
        parent.join()
        os._exit(1)


def _do(job: Any) -> Any:
    return _work(job)


def in_threads(work: Callable[[Job], Result], jobs: Iterable[Job], threads: int, ahead: int) -> Iterator[Result]:
    """Results in the order of the jobs, of which no more than `ahead` are taken early."""
    pool = ThreadPoolExecutor(threads)
    try:
        waiting: deque[Future[Result]] = deque()
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
