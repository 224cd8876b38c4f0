import shutil
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import nibabel as nib
import numpy as np
import pytest
import xarray as xr
import zarr
from distributed import Client, LocalCluster
from image_files import AFFINE, save, series

import dhyper
from dhyper.store import study as study_module
from dhyper.store.schema import FIELDS

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1" / "study.zarr"
X = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "study [1].zarr"))


def write(store, values=X, **options):
    return dhyper.from_arrays({"a": values}, store, standardize=False, **options)


def test_format_1_opens_whole():
    study = dhyper.open_study(FIXTURE).compute()
    nan = np.nan
    volume = '{"kind": "volume", "shape": [3, 1, 1], "affine": ' + str(np.eye(4).tolist()) + ', "_code": 2}'
    expected = {
        "bold": [
            [[1, -1, -1], [-1, 1, 1], [1, -1, -1], [-1, 1, 1]],
            [[1, -1, nan], [-1, 1, nan], [nan] * 3, [nan] * 3],
        ],
        "subject": ["01", "1"],
        "space_id": ["volume-2dcde8c4e25c"] * 2,
        "geometry": [volume] * 2,
        "time": [0, 1, 2, 3],
        "run": [1, 1, 2, 2],
        "run_name": ["intro", "intro", "end", "end"],
        "run_row": [0, 1, 0, 1],
        "t_r": [2] * 4,
        "label": [[""] * 4] * 2,
        "has_time": [[True] * 4, [True, True, False, False]],
        "scan_id": [
            [8353036068971958706, 8353036068971958706, 4652909927733348929, 4652909927733348929],
            [2128530222634026062, 2128530222634026062, 0, 0],
        ],
        "frame": [[0, 1, 0, 1], [0, 1, -1, -1]],
        "row_id": [
            [2914242138983444913, 4978249715107050977, 8692547502809186713, 4940272136539794063],
            [3974828545041032570, 62221184621083975, 0, 0],
        ],
        "frame_time": [[0, 2, 0, 2], [0, 2, nan, nan]],
        "has_voxel": [[True] * 3, [True, True, False]],
        "voxel_id": [[1, 0, 2], [1, 0, -1]],
        "voxel_region": [3, 7, 7],
        "region": [3, 7],
        "region_name": ["V1", "V2"],
        "scan": [1, 2],
        "source": [["/data/0.nii", "/data/1.nii"], ["/data/2.nii", ""]],
        "events": [["onset\tduration\n0\t1.5\n", ""], ["", ""]],
        "confounds": [["", ""], ["", ""]],
        "confounds_removed": [[False] * 4] * 2,
        "data_set": ["", ""],
        "voxel_mean": [[[4, 2, 7], [14, 12, 17]], [[24, 22, nan], [nan] * 3]],
        "voxel_std": [[[2, 1, 3], [2, 1, 3]], [[2, 1, nan], [nan] * 3]],
    }
    assert set(study.variables) == set(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(study[name], values, err_msg=name)


def test_hashes_are_those_of_format_1(tmp_path):
    values = np.array([[1, 3], [6, 2], [4, 10]], np.int16).reshape(3, 1, 1, 2)
    now = dhyper.from_images({"a": save(tmp_path / "x.nii", values, np.eye(4))}, tmp_path / "study")
    then = dhyper.open_study(FIXTURE).isel(subject=[0], time=[0, 1])
    for name in ("row_id", "scan_id", "space_id"):
        np.testing.assert_array_equal(now[name], then[name])


def test_plain_xarray_reads_a_study(tmp_path, monkeypatch):
    monkeypatch.setattr(study_module, "CHUNK_BYTES", 1)
    sharded = dhyper.simulate(tmp_path / "s", n_subjects=2, n_times=6, n_voxels=2999, n_components=1)
    for store, study in [(tmp_path / "s", sharded), (FIXTURE, dhyper.open_study(FIXTURE))]:
        plain = xr.open_zarr(store, consolidated=False)
        assert list(plain.data_vars) == ["bold"]
        assert plain.has_voxel.dtype == bool
        for name in set(FIELDS) - ({"data_set", "confounds_removed"} if store == FIXTURE else set()):
            np.testing.assert_array_equal(plain[name].values, study[name].values, err_msg=name)
    part = {"subject": 1, "time": [4, 1], "voxel": slice(1990, 2999, 7)}
    np.testing.assert_array_equal(sharded.bold.isel(part), sharded.bold.compute().isel(part))


def flip(file, place):
    raw = bytearray(file.read_bytes())
    raw[place] ^= 1
    file.write_bytes(raw)


DAMAGE = {
    "deleted": Path.unlink,
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-5]),
    "emptied": lambda file: file.write_bytes(b""),
    "first byte": lambda file: flip(file, 0),
    "last byte": lambda file: flip(file, -1),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "chunk", ["bold/c/1/0/0", "has_voxel/c/1/0", "subject/c/0", "t_r/c/0", "run/c/0", "voxel_mean/c/0/0/0"]
)
def test_damaged_chunk_is_named(copy, damage, chunk):
    DAMAGE[damage](copy / chunk)
    with pytest.raises(dhyper.StoreError, match=f"{chunk} is damaged"):
        dhyper.open_study(copy).compute()


@pytest.mark.parametrize("damage", ["deleted", "cut"])
@pytest.mark.parametrize("node", ["", "bold", "region_name"])
def test_damaged_metadata_is_refused(copy, damage, node):
    DAMAGE[damage](copy / node / "zarr.json")
    with pytest.raises(dhyper.StoreError, match=f"{node}.*Restore"):
        dhyper.open_study(copy)


def test_newer_and_foreign_stores_are_refused(copy, tmp_path):
    zarr.open_group(copy).update_attributes({"dhyper_format": 99})
    zarr.open_group(tmp_path / "foreign")
    for store, message in [
        (copy, "version 99.*Upgrade"),
        (tmp_path / "foreign", "not one of"),
        (tmp_path, "not a Zarr"),
    ]:
        with pytest.raises(dhyper.StoreError, match=message):
            dhyper.open_study(store)
    with pytest.raises(FileNotFoundError, match="no study"):
        dhyper.open_study(tmp_path / "none")


def test_overwrite_replaces_only_a_study_and_only_when_whole(copy, tmp_path):
    old = dhyper.open_study(copy)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write(copy)
    with pytest.raises(dhyper.InputError, match="no voxel"):
        write(copy, 0 * X, overwrite=True)
    assert old.bold[0, 0, 0] == 1
    np.testing.assert_array_equal(write(copy, overwrite=True).bold[0], X)
    with pytest.raises(dhyper.StoreError, match="was replaced"):
        old.bold.compute()
    with pytest.raises(FileExistsError, match="left alone"):
        write(tmp_path, overwrite=True)
    assert list(tmp_path.iterdir()) == [copy]


KILLED = """
import os, sys, dhyper
from dhyper.store.new_store import NewStore
NewStore.put = lambda *_: os._exit(9)
dhyper.from_images({"a": sys.argv[1]}, sys.argv[2], scratch=sys.argv[3], overwrite=True)
"""


@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.slow
def test_a_killed_writer_leaves_nothing_that_opens(tmp_path, replacing):
    file, store, scratch = (
        save(tmp_path / "x.nii", series(0)),
        tmp_path / "out" / "study",
        tmp_path / "scratch",
    )
    if replacing:
        write(store)
    assert subprocess.run([sys.executable, "-c", KILLED, file, store, scratch], check=False).returncode == 9
    if replacing:
        np.testing.assert_array_equal(dhyper.open_study(store).bold[0], X)
    else:
        with pytest.raises(dhyper.StoreError, match="unfinished"):
            dhyper.open_study(store)
    assert dhyper.from_images({"a": file}, store, scratch=scratch, overwrite=replacing).has_voxel.sum() == 60
    assert list(store.parent.iterdir()) == [store]
    assert not list(scratch.iterdir())


def test_too_little_room_is_refused_early(tmp_path, monkeypatch):
    file, store = save(tmp_path / "x.nii", series(0)), tmp_path / "study"
    usage = shutil.disk_usage(tmp_path)
    for free, message in [(3000, "larger disk"), (5000, "Set scratch")]:
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: usage._replace(free=free))
        with pytest.raises(dhyper.TooLargeError, match=message):
            dhyper.from_images({"a": file}, store)
    monkeypatch.undo()
    with (
        dask.config.set({"dhyper.task-memory": "1MB"}),
        pytest.raises(dhyper.TooLargeError, match="per task"),
    ):
        dhyper.from_images({"a": file}, store)
    assert not store.exists()


def test_a_target_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(dhyper.InputError, match="cannot be written"):
        write(tmp_path / "file" / "study")


def test_a_url_is_a_store(tmp_path):
    url = f"memory://{tmp_path.name}/study.zarr"
    images = {"a": save(tmp_path / "x.nii", series(0))}
    write(url)
    remote = dhyper.from_images(images, url, overwrite=True)
    xr.testing.assert_equal(remote.compute(), dhyper.from_images(images, tmp_path / "local").compute())


@pytest.mark.slow
def test_a_cluster_in_another_folder_writes_the_same(tmp_path, monkeypatch):
    images = {name: save(tmp_path / f"{name}.nii.gz", series(seed)).name for seed, name in enumerate("ab")}
    atlas = nib.Nifti1Image(np.arange(60, dtype=np.int16).reshape(4, 5, 3) % 3, AFFINE)
    confounds = dict.fromkeys(images, np.arange(12.0))

    def ingest(folder):
        first = dhyper.from_images(images, f"{folder}/1", atlas=atlas, confounds=confounds, scratch="scratch")
        return [
            first.compute(),
            dhyper.from_images(images, f"{folder}/2", like=first).compute(),
            write(f"{folder}/3", region=[2, 1, 2, 1, 0]).compute(),
            dhyper.from_arrays([da.from_array(X, 3), X**2], f"{folder}/4", region=[2, 1, 2, 1, 0]).compute(),
            dhyper.simulate(f"{folder}/5", n_subjects=2, n_times=8, n_voxels=9, n_components=2).compute(),
        ]

    options = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "750MB"}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster,
        Client(cluster) as client,
    ):
        monkeypatch.chdir(tmp_path)
        on_cluster = ingest("cluster")
        assert not any(client.run(lambda: {"sklearn", "nilearn"} & set(sys.modules)).values())
    for first, second in zip(on_cluster, ingest("local"), strict=True):
        xr.testing.assert_identical(first, second)
