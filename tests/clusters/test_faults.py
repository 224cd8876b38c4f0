"""Real kills and a real full disk."""

import os
import signal
import subprocess
import sys
import threading
import time

import dask
import nibabel as nib
import numpy as np
import pytest
import xarray as xr
from aligners import assert_close, planted, regularized
from distributed import Client, LocalCluster
from testbeds import run

import dhyper

STAGES = ["ingest", "fit", "transform"]


@pytest.fixture(scope="module")
def images(folder):
    found = {}
    for subject, x in planted((8000,) * 6, 240).items():
        found[subject] = [folder / f"{subject}{number}.nii" for number in range(2)]
        for file, part in zip(found[subject], np.split(x, 2), strict=True):
            nib.Nifti1Image(part.T.reshape(20, 20, 20, -1), np.eye(4)).to_filename(file)
    return found


@pytest.fixture(scope="module")
def client(folder):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(folder)}
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10 minutes"}),
        LocalCluster(
            n_workers=2, threads_per_worker=1, preload=["dhyper.align.regularized"], **options
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def pipeline(images, out, stored):
    """Yields each stage's name before it starts, and last the results."""
    yield "ingest"
    study = dhyper.from_images(images, out / "study.zarr", t_r=2)
    yield "fit"
    model = dhyper.RegularizedHyperalignment()
    model.fit(dhyper.select(study, runs=1), store=out / "model.zarr" if stored else None)
    yield "transform"
    shared = model.transform(dhyper.select(study, runs=2)).compute()
    yield study.compute(), model.maps_.compute(), shared


@pytest.fixture(scope="module")
def undisturbed(client, images, tmp_path_factory):
    """The results, and how long each stage takes."""
    with client.as_current():
        for _ in range(2):  # the first loads the code
            steps = [
                (step, time.monotonic()) for step in pipeline(images, tmp_path_factory.mktemp("calm"), True)
            ]
    return steps[-1][0], dict(zip(STAGES, np.diff([moment for _, moment in steps]), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_a_killed_worker_changes_nothing(client, images, undisturbed, tmp_path, seed):
    (study, maps, shared), seconds = undisturbed
    random, stage = np.random.default_rng(seed), STAGES[seed % 3]
    client.wait_for_workers(2, timeout=120)
    victim = int(random.choice(sorted(client.run(os.getpid).values())))
    killer = threading.Timer(random.uniform(0, 0.8 * seconds[stage]), os.kill, (victim, signal.SIGKILL))
    with client.as_current():
        for step in pipeline(images, tmp_path, stored=seed % 2):
            if step == stage:
                killer.start()
    killer.join()
    assert victim not in client.run(os.getpid, on_error="ignore").values()
    xr.testing.assert_equal(step[0], study)
    assert_close(step[1], maps, 1e-6)
    assert_close(step[2], shared, 1e-6)


KILLED_CLIENT = """
import os, signal, sys
import dhyper
from dhyper.core.progress import listening

def note(step, done, total):
    print(step, flush=True)
    if step == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)

with listening(note):
    dhyper.RegularizedHyperalignment().fit(dhyper.open_study("study.zarr"), store="model.zarr")
"""


def test_a_killed_client_does_not_repeat_the_first_pass(images, tmp_path):
    study = dhyper.from_images(images, tmp_path / "study.zarr", t_r=2)
    command = [sys.executable, "-c", KILLED_CLIENT]
    killed = subprocess.run([*command, "Making the maps"], cwd=tmp_path, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL
    assert "Decomposing subjects" in killed.stdout
    assert "Decomposing subjects" not in run(*command, "never", cwd=tmp_path)
    expected = dhyper.RegularizedHyperalignment().fit(study)
    assert_close(dhyper.load_model(tmp_path / "model.zarr").maps_, expected.maps_, 1e-6)


@pytest.fixture
def small_disk(tmp_path):
    run("mount", "-t", "tmpfs", "-o", "size=4m", "small", tmp_path)
    yield tmp_path
    run("umount", "--lazy", tmp_path)


@pytest.mark.parametrize("free", [0, 20_000, 150_000, 600_000])
@pytest.mark.parametrize("way", ["save", "fit", "ingest"])
def test_a_full_disk_leaves_the_earlier_store_whole(small_disk, way, free):
    small, large, store = planted((50,) * 3), planted((12000,) * 3), small_disk / "store.zarr"
    if way == "ingest":
        before = dhyper.from_arrays(small, store)["bold"].compute()
    else:
        before = regularized().fit(small, store=store).maps_.compute()
    disk = os.statvfs(small_disk)
    (small_disk / "filler").write_bytes(bytes(disk.f_bavail * disk.f_frsize - free))
    write = {
        "save": lambda: regularized().fit(large).save(store, overwrite=True),
        "fit": lambda: regularized().fit(large, store=store, overwrite=True),
        "ingest": lambda: dhyper.from_arrays(large, store, overwrite=True),
    }[way]
    with pytest.raises(dhyper.TooLargeError, match=r"disk|free"):
        write()
    after = dhyper.open_study(store)["bold"] if way == "ingest" else dhyper.load_model(store).maps_
    xr.testing.assert_identical(after.compute(), before)
    (small_disk / "filler").unlink()
    if way != "ingest":
        write()
        assert dhyper.load_model(store).maps_.shape[1] == 12000
