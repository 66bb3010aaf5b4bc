"""How a call behaves in the user's process: its threads, and its progress bars.

BLAS gets one thread, and a second works ahead. Our matrices are small, so BLAS threads mostly wait
for each other, and their number changes the rounding: with one, the same seed gives the same model
on any number of workers.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any

import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS before the controller looks for it)
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

from sysid_nn.errors import plain_options

_controller = cache(ThreadpoolController)
_this_thread = threading.local()
_SECONDS_UNSEEN = 2.0
_hidden = ContextVar("hidden", default=False)


def _limit() -> Any:
    return _controller().limit(limits=1, user_api="blas")


class _ProcessLimit:
    """Holds a limit that all threads share, from the first user's entry to the last one's exit.

    threadpoolctl ignores every thread but the one that set a limit, while that one lives. So the
    limit is set and lifted by threads that end at once.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._limits = threading.Lock(), 0, list[Any]()

    def __enter__(self) -> None:
        self._count(1, lambda: self._limits.append(_limit()))

    def __exit__(self, *_: object) -> None:
        self._count(-1, lambda: self._limits.pop().restore_original_limits())

    def _count(self, change: int, if_alone: Callable[[], None]) -> None:
        with self._lock:
            self._users += change
            if self._users == max(change, 0):
                (helper := threading.Thread(target=if_alone)).start()
                helper.join()


_process_limit = _ProcessLimit()


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limit BLAS until the last of any nested or concurrent users leaves. Also a decorator."""
    if getattr(_this_thread, "is_limited", False):
        yield
        return
    # Some builds of BLAS keep one limit for the process, and others one for each thread.
    with _process_limit if threading.active_count() > 1 else nullcontext(), _limit():
        _this_thread.is_limited = True
        try:
            yield
        finally:
            _this_thread.is_limited = False


def made_ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Yield the same items, while a second thread makes the next. None of them may be None."""
    # The context carries NumPy's error state.
    context = copy_context()

    def following() -> Item | None:
        return context.run(lambda: next(items, None))

    with ThreadPoolExecutor(1) as worker:
        coming = worker.submit(following)
        while (item := coming.result()) is not None:
            coming = worker.submit(following)
            yield item


def public[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a call that users make: it is given `plain` options, and one BLAS thread."""
    return single_threaded_blas()(plain_options(function))


class _Bar(tqdm):  # type: ignore[misc]
    """A bar without tqdm's watching thread, which would outlive the call."""

    monitor_interval = 0


def progress_bar(description: str, unit: str, total: int | None = None) -> Any:
    """Return a tqdm bar, which leaves no trace when it closes."""
    # With None, tqdm shows itself on a terminal; it takes a notebook's stream for a file.
    disable = _hidden.get() or (False if "ipykernel" in sys.modules else None)
    return _Bar(
        desc=description,
        unit=unit,
        total=total,
        disable=disable,
        leave=False,
        delay=_SECONDS_UNSEEN,
    )


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """Hide the bars of work that is itself one step of a longer job. Also a decorator."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)
