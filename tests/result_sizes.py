"""Measuring what tasks hand to one another."""

from contextlib import contextmanager

from dask.callbacks import Callback
from dask.sizeof import sizeof


@contextmanager
def task_results():
    """Collects the name and the bytes of each task's result, on a local scheduler."""
    found = []
    with Callback(posttask=lambda key, result, *_: found.append((str(key), sizeof(result)))):
        yield found
