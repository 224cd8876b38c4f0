"""One writer at a time. A writer that has died holds no lock."""

import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from random import SystemRandom
from uuid import uuid4

from filelock import FileLock, Timeout

from dhyper.store.location import Location
from dhyper.store.ownership import LOCK

_BEAT_SECONDS = 3.0
_SILENCE_SECONDS = 60.0  # after which a writer on another machine counts as dead


class DiskLock:
    """The operating system's lock on a file in `folder`, which ends with the process."""

    def __init__(self, folder: Location, name: str = LOCK) -> None:
        self.file = Path(folder.url, name)
        self._lock = FileLock(self.file, timeout=0, thread_local=False)

    def acquire(self) -> bool:
        try:
            self._lock.acquire()
        except Timeout:
            return False
        except FileNotFoundError:
            if self.file.parent.exists():
                raise
            return False  # the last holder was just removing the folder
        return True

    def is_held(self) -> bool:
        return self._lock.is_locked

    def release(self) -> None:
        # Unlinked while it is held: filelock does not take a file that has lost its name. Windows refuses this,
        # and there filelock removes the file itself.
        with suppress(OSError):
            self.file.unlink()
        self._lock.release()


class ObjectLock:
    """The lock of an object store, which has none of its own.

    A writer puts an object of its own name into `folder`, lists the folder, and gives way if it finds a living
    writer's. Of two, at least one sees the other, provided that listings are up to date, as on S3, Google Cloud
    Storage and Azure. A writer shows that it lives by a DiskLock on its own machine, and to other machines by
    rewriting its object every few seconds.
    """

    def __init__(self, folder: Location) -> None:
        self._folder, self._name = folder, f"{LOCK}.{uuid4().hex}"
        self._alive = _sign_of_life(self._name)
        self._stop = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)

    def acquire(self) -> bool:
        for _ in range(5):  # two that come at the same moment both give way, and try again
            if not all(map(self._remove_if_dead, self._others())):
                return False
            self._alive.acquire()
            try:
                (self._folder / self._name).write(b"")
                if not self._others():
                    self._beating.start()
                    return True
            finally:
                if not self._beating.is_alive():
                    self.release()
            time.sleep(SystemRandom().uniform(0.05, 0.5))
        return False

    def is_held(self) -> bool:
        return (self._folder / self._name).exists()

    def release(self) -> None:
        if self._beating.is_alive():
            self._stop.set()
            self._beating.join()
        try:
            self._folder.delete([self._name])
        finally:
            self._alive.release()

    def _others(self) -> list[str]:
        return [name for name in self._folder.entries() if name.startswith(f"{LOCK}.") and name != self._name]

    def _remove_if_dead(self, name: str) -> bool:
        alive, file = _sign_of_life(name), self._folder / name
        if alive.file.exists():
            if not alive.acquire():
                return False
            self._folder.delete([name])
            alive.release()
            return True
        seen, deadline = file.read(), time.monotonic() + _SILENCE_SECONDS
        while time.monotonic() < deadline and file.exists():
            time.sleep(_BEAT_SECONDS / 6)
            if file.read() not in (seen, b""):
                return False
        self._folder.delete([name])
        return True

    def _beat(self) -> None:
        while not self._stop.wait(_BEAT_SECONDS):
            with suppress(Exception):  # the service may answer the next beat
                if self.is_held():
                    (self._folder / self._name).write(uuid4().bytes)


def _sign_of_life(name: str) -> DiskLock:
    return DiskLock(Location.of(tempfile.gettempdir()), name)
