"""Runs a function over a list in several processes."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from torchmend_codemods import TorchmendError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST = 8
_function: Callable[[Any], Any]


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(count, _MOST)


def run(function: Callable[[Item], Result], items: Sequence[Item], jobs: int) -> Iterator[Result]:
    """The results, in any order.

    Each process works through a stretch of neighbours, as those ask the same questions of the
    analysis. One that is done takes over the far end of the longest stretch left.
    """
    import multiprocessing
    from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, ProcessPoolExecutor, wait

    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    size = len(items)
    stretches = [deque(items[n * size // jobs : (n + 1) * size // jobs]) for n in range(jobs)]
    pools = [ProcessPoolExecutor(1, context, _start, (function,)) for _ in stretches]
    running: dict[Any, int] = {}

    def feed(worker: int) -> None:
        own, longest = stretches[worker], max(stretches, key=len)
        if longest:
            running[pools[worker].submit(_work, own.popleft() if own else longest.pop())] = worker

    try:
        # Two at a time, so that no process waits for this one.
        for worker in [*range(jobs)] * 2:
            feed(worker)
        while running:
            for done in wait(running, return_when=FIRST_COMPLETED).done:
                feed(running.pop(done))
                yield done.result()
    except BrokenExecutor:
        raise TorchmendError("a worker was killed; if memory ran out, try fewer --jobs") from None
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.disable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    import multiprocessing

    if process := multiprocessing.parent_process():
        # Later workers hold the parent's end of this pipe open, and end in their turn.
        process.join()
        os._exit(1)


def _work(item: Any) -> Any:
    return _function(item)
