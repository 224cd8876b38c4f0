"""What a kill would leave of a folder, without a process to kill. benchmarks/kills.py sends real signals."""

import os
import shutil
import threading

import dask
import pytest


def states_when_killed(folder, write, n_states):
    """Copies of `folder` before some of the renames and deletions that `write` makes, from the first to the last."""
    copies, caller = [], threading.current_thread()

    def copying_first(function):
        def wrapped(path, *rest, **options):
            # Zarr's own threads only fill an unfinished store.
            if str(path).startswith(str(folder)) and threading.current_thread() is caller:
                copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))
            return function(path, *rest, **options)

        return wrapped

    with pytest.MonkeyPatch.context() as patch, dask.config.set(scheduler="sync"):
        patch.setattr(os, "replace", copying_first(os.replace))
        patch.setattr(os, "unlink", copying_first(os.unlink))
        write(folder)
    # The last two steps only release the lock.
    return [copies[n] for n in sorted({(len(copies) - 3) * n // n_states for n in range(n_states + 1)})]


def plant(folder):
    """A user's file in every folder, and some with names near those of dhyper's own."""
    files = [each / "notes.txt" for each in (folder, *folder.rglob("*")) if each.is_dir()]
    files += [folder / name for name in (".git/HEAD", "scratch/0.npz", "bold/c/99/0/0", "bold/c/7")]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    return [file.relative_to(folder) for file in files]


def all_there(folder, files):
    return all((folder / file).read_text() == "mine" for file in files)
