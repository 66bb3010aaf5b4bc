"""Progress bars, for work that has lasted a while on a terminal or in a notebook."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

_SECONDS_UNSEEN = 2.0
_hidden = ContextVar("hidden", default=False)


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
