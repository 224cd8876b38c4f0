"""What is checked of a cluster before it is given work, and how its results come back."""

import time
from functools import partial

import pytest
from aligners import planted, regularized
from dask import delayed
from distributed import Client, Event

import dhyper
from dhyper.core.progress import listening
from dhyper.core.tasks import compute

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


def test_a_result_leaves_the_workers_while_other_tasks_run(client):
    quick, event = delayed(bytes)(20), Event("the quick result has left")
    waiting = delayed(lambda _, event: event.wait(30))(delayed(len)(quick), event)

    def release(step, done, total):
        deadline = time.monotonic() + 20
        while done == 1 and time.monotonic() < deadline:
            if not any(quick.key in keys for keys in client.has_what().values()):
                return event.set()
            time.sleep(0.02)

    with listening(release):
        assert compute([quick, waiting, quick], "Testing") == [bytes(20), True, bytes(20)]
