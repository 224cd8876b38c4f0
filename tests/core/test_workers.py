"""What is checked of a cluster before it is given work."""

from functools import partial

import pytest
from aligners import planted, regularized
from distributed import Client

import dhyper

SMALL = {"n_subjects": 2, "n_times": 20, "n_voxels": 10, "n_components": 2}


def set_version(version):
    import dhyper

    dhyper.__version__ = version


def test_another_version_on_a_worker_is_refused(client):
    worker = min(client.nthreads())
    client.run(set_version, "0.0.0", workers=[worker])
    try:
        with pytest.raises(dhyper.InputError, match=f"Worker {worker} has dhyper 0.0.0"):
            regularized().fit(planted())
    finally:
        client.run(set_version, dhyper.__version__)
    assert regularized().fit(planted()).n_components_ == 3


@pytest.mark.parametrize("kind", ["study", "model"])
def test_a_store_that_workers_cannot_see_is_refused(client, monkeypatch, kind):
    monkeypatch.setattr("dhyper.store.new_store._PATIENCE_SECONDS", 0)
    write = {"study": partial(dhyper.simulate, **SMALL), "model": partial(regularized().fit, planted())}[kind]
    with pytest.raises(dhyper.StoreError, match="cannot see"):
        write(store=f"memory://unseen-{kind}")


def test_a_study_that_workers_cannot_see_is_refused(cluster):
    study = dhyper.from_arrays(planted(), "memory://unseen-input")
    with Client(cluster), pytest.raises(dhyper.StoreError, match="workers"):
        regularized().fit(study)
