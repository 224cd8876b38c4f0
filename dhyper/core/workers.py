"""Dealing with a cluster's processes: checking them, and giving them values."""

import pkgutil
from typing import Any
from uuid import uuid4
from weakref import WeakKeyDictionary

import dask.sizeof
from dask import delayed
from distributed import Client, Future

from dhyper._version import __version__
from dhyper.errors import InputError

DURABLE_BYTES = 8 * 2**20  # distributed warns of a graph above 10 MB

# Dask has glibc give freed arrays back at once, so that the kernel must zero each new one. That can take as long as
# the arithmetic of many small matrices. Workers that start with these settings reuse their memory.
REUSING_MEMORY = {
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**26,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**24,
}
_checked: WeakKeyDictionary[Client, set[str]] = WeakKeyDictionary()


def check_versions(client: Client) -> None:
    """Refuse a scheduler or a worker with another dhyper, or none. Each is asked once."""
    known, found = _checked.setdefault(client, set()), {}
    question = (pkgutil.resolve_name, "dhyper:__version__")  # which can be put without dhyper
    if "The scheduler" not in known:
        try:
            found["The scheduler"] = client.run_on_scheduler(*question)
        except ImportError as error:
            found["The scheduler"] = error
    if new := [address for address in client.nthreads() if f"Worker {address}" not in known]:
        answers = client.run(*question, workers=new, on_error="return")
        found |= {f"Worker {address}": answer for address, answer in answers.items()}
    for who, answer in found.items():
        if answer == __version__:
            known.add(who)
        elif isinstance(answer, str | ImportError):  # any other error is a worker that has just gone
            has = f"dhyper {answer}" if isinstance(answer, str) else f"no dhyper ({answer})"
            raise InputError(
                f"{who} has {has}, and this client has {__version__}. Install the same everywhere."
            )


def send(client: Client, value: Any, *, durable: bool = True) -> Future:
    """Put a value on the cluster. The scheduler keeps a `durable` one that is small, so it outlives its worker."""
    if durable and dask.sizeof.sizeof(value) <= DURABLE_BYTES:
        return client.compute(delayed(value, name=f"value-{uuid4().hex}", traverse=False))
    return client.scatter([value], hash=False)[0]
