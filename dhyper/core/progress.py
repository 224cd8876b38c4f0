"""How the engine tells an interface what it is doing."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import dask.config
from tqdm import tqdm

Listener = Callable[[str, int, int], None]  # step, results done, results in all

_QUIET_SECONDS = 0.5  # a shorter step shows no bar

_listener: ContextVar[Listener | None] = ContextVar("dhyper_progress", default=None)
_bar: ContextVar[tqdm | None] = ContextVar("dhyper_bar", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(step: str, done: int, total: int) -> None:
    if listener := _listener.get():
        listener(step, done, total)
    elif dask.config.get("dhyper.progress", "ipykernel" in sys.modules):
        _draw(step, done, total)


def _draw(step: str, done: int, total: int) -> None:
    """A bar in plain text, which a notebook shows without widgets."""
    bar = _bar.get()
    if bar is None or not done:
        if bar is not None:
            bar.close()
        bar = tqdm(desc=step, total=total, leave=False, delay=_QUIET_SECONDS)
        _bar.set(bar)
    bar.update(done - bar.n)
    if done == total:
        bar.close()
