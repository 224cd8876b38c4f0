import dask
import numpy as np
import pytest
import xarray as xr

import dhyper
from dhyper.core.blocks import join, streams
from dhyper.store import study as study_module

SIZES = {"n_subjects": 3, "n_times": 121, "n_voxels": 1300, "n_components": 4}


@pytest.fixture(autouse=True)
def _narrow_chunks(monkeypatch):
    monkeypatch.setattr(study_module, "CHUNK_BYTES", 1)
    monkeypatch.setattr(study_module, "CHUNKS_PER_SHARD", 2)


def test_stored_lazy_and_saved_studies_are_the_same(tmp_path):
    stored = dhyper.simulate(tmp_path / "study.zarr", **SIZES)
    lazy = dhyper.simulate(**SIZES)
    assert lazy.bold.chunks == stored.bold.chunks == ((1, 1, 1), (121,), (434, 434, 432))
    with dask.config.set(scheduler="sync"):
        xr.testing.assert_identical(lazy.compute(), stored.compute())
    assert stored.subject.values.tolist() == ["01", "02", "03"]
    assert np.bincount(stored.run).tolist() == [0, 61, 60]
    lazy.to_zarr(tmp_path / "saved.zarr", consolidated=False)
    xr.testing.assert_equal(dhyper.open_study(tmp_path / "saved.zarr").compute(), stored.compute())


def test_signal_is_shared_and_maps_are_not():
    first, second, _ = dhyper.simulate(**SIZES, noise=0).bold.values
    assert np.linalg.matrix_rank(np.hstack([first, second]), tol=1e-2) == 4
    assert np.linalg.matrix_rank(np.vstack([first, second]), tol=1e-2) == 8


def test_noise_is_relative_to_a_voxels_signal():
    sizes = SIZES | {"n_times": 1000, "n_voxels": 100}
    signal = dhyper.simulate(**sizes, noise=0).bold.values
    mixed = dhyper.simulate(**sizes, noise=2).bold.values
    assert mixed.std() == pytest.approx(1, abs=0.02)
    assert (mixed * 5**0.5 - signal).std() / signal.std() == pytest.approx(2, abs=0.06)


def test_no_components_is_pure_noise():
    bold = dhyper.simulate(**SIZES | {"n_components": 0}).bold.values
    assert np.linalg.norm(np.hstack(bold), 2) < 1.02 * (121**0.5 + 3900**0.5)


def test_rows_have_the_same_identity_only_where_they_have_the_same_values():
    study = dhyper.simulate(**SIZES)
    assert np.unique(study.row_id).size == 3 * 121
    fewer = dhyper.simulate(**SIZES | {"n_subjects": 2})
    np.testing.assert_array_equal(fewer.bold, study.bold[:2])
    np.testing.assert_array_equal(fewer.row_id, study.row_id[:2])
    for change in ({"seed": 1}, {"noise": 1}):
        other = dhyper.simulate(**SIZES, **change)
        assert not np.isin(other.row_id, study.row_id).any()
        assert not np.isin(other.scan_id, study.scan_id).any()


@pytest.mark.parametrize("bad", [{"n_subjects": 0}, {"n_times": 3}, {"n_components": 200}, {"noise": -1}])
def test_bad_parameters_are_named(bad):
    with pytest.raises(dhyper.InputError, match=next(iter(bad))):
        dhyper.simulate(**SIZES | bad)


@pytest.mark.parametrize("name", ["bold", "has_voxel", "voxel_id"])
def test_a_task_can_make_each_lazy_block_by_itself(name):
    study = dhyper.simulate(n_subjects=3, n_times=20, n_voxels=1200, n_components=2)
    sources = streams(study[name].data)
    assert not any(source.held for source in sources)
    np.testing.assert_array_equal(join(sources[2].blocks()), study[name].values[2])
