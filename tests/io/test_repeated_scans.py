"""One scan under two ids, or as two runs, is refused."""

import os
import shutil

import numpy as np
import pytest
from image_files import rows, save, series

import dhyper

BOTH = "of subject 'c' holds the same data as run '1' of subject 'a'"


def trimmed(_, path):
    save(path, series(0)[..., 2:].astype(float))


@pytest.mark.parametrize("repeat", [None, os.symlink, os.link, shutil.copy, trimmed])
def test_files(tmp_path, repeat):
    first, other = (save(tmp_path / f"{n}.nii", series(n)) for n in range(2))
    again = tmp_path / "again.nii" if repeat else first
    if repeat:
        repeat(first, again)
    with pytest.raises(dhyper.InputError, match=BOTH):
        dhyper.from_images({"a": first, "b": other, "c": again}, tmp_path / "s")
    with pytest.raises(dhyper.InputError, match="Run '3' of subject 'a' holds the same data as run '1'"):
        dhyper.from_images({"a": [first, other, again]}, tmp_path / "s")
    assert not (tmp_path / "s").exists()


def test_arrays(tmp_path):
    x, y, z = (rows(series(n)) for n in range(3))
    for again in (np.vstack([x, y]), np.vstack([z, x[::-1]])):
        data = {"a": np.vstack([x, y]), "c": again}
        with pytest.raises(dhyper.InputError, match=BOTH):
            dhyper.from_arrays(data, tmp_path / "s", run=np.repeat([1, 2], 12))
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize("n_values", [3, 10, 30])
def test_rows_of_small_numbers_may_be_equal_by_chance(tmp_path, n_values):
    data = np.random.default_rng(0).integers(n_values, size=(6, 100, 2))
    assert dhyper.from_arrays(data, tmp_path / "s").has_time.all()
