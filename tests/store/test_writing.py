"""dhyper deletes only what it wrote, one writer holds a store at a time, and a kill leaves one whole result."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from image_files import save, series
from killing import all_there, plant, states_when_killed

import dhyper
from dhyper.io import writer
from dhyper.store import staging

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1" / "study.zarr"
X = np.random.default_rng(0).normal(size=(8, 5)).astype(np.float32)


def write(store, values=X, subject="a", **options):
    return dhyper.from_arrays({subject: values}, store, standardize=False, **options)


def values_in(store):
    return dhyper.open_study(store).bold.values[0].tolist()


def test_overwriting_keeps_users_files_and_the_runs_own_input(tmp_path):
    store = shutil.copytree(FIXTURE, tmp_path / "study")
    mine = plant(store)
    image = save(store / "bold" / "run.nii", series(0))
    write(store / "inner.zarr")
    (store / "link").symlink_to(store / "inner.zarr")
    (store / "empty").mkdir()
    with pytest.raises(dhyper.InputError, match="no voxel"):
        write(store, 0 * X, overwrite=True)
    assert dhyper.from_images({"a": image}, store, overwrite=True).sizes["voxel"] == 60
    dhyper.append_subjects(
        store, dhyper.from_images({"b": save(tmp_path / "b.nii", series(1))}, tmp_path / "b")
    )
    assert all_there(store, mine)
    assert image.exists()
    assert values_in(store / "link") == X.tolist()
    assert (store / "empty").is_dir()


def test_a_failed_write_keeps_users_files_and_can_be_run_again(tmp_path, monkeypatch):
    store, images, mine = tmp_path / "study", {"a": save(tmp_path / "a.nii", series(0))}, []

    def fail(*_):
        mine.extend(plant(store))
        raise dhyper.InputError("bad input")

    with monkeypatch.context() as patch:
        patch.setattr(writer, "_write_fields", fail)
        with pytest.raises(dhyper.InputError, match="bad input"):
            dhyper.from_images(images, store)
    assert not list(store.glob("scratch/**/*.raw"))
    assert dhyper.from_images(images, store).sizes["voxel"] == 60
    assert all_there(store, mine)


def test_a_task_that_outlives_a_failed_write_does_not_block_the_next(tmp_path):
    for name in ("bold/c/0/0/0", f"provenance/.{32 * 'a'}.partial"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("late")
    assert write(tmp_path).bold.values[0].tolist() == X.tolist()


def test_nothing_of_the_users_gives_way_to_a_result(tmp_path):
    store = tmp_path / "study"
    write(store)
    mine = store / "has_voxel/c/1/0"
    mine.parent.mkdir()
    mine.write_text("mine")
    with pytest.raises(FileExistsError, match="has_voxel/c/1/0 is not dhyper's"):
        dhyper.from_arrays([X, X**2], store, overwrite=True)
    assert mine.read_text() == "mine"
    (store / "bold").rename(tmp_path / "elsewhere")
    (store / "bold").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(FileExistsError, match="bold is a link"):
        write(store, X**2, overwrite=True)
    assert values_in(store) == X.tolist()
    assert not (store / "unfinished.dhyper").exists()


PLAIN = dhyper.RegularizedHyperalignment(n_components=2, ridge=1.0)


@pytest.mark.filterwarnings("ignore::dhyper.DataWarning")  # the data are noise
@pytest.mark.parametrize("wrapper", ["PiecewiseAlignment", "ConnectivityAlignment"])
def test_a_fit_knows_all_its_scratch_files(tmp_path, wrapper):
    data = list(np.random.default_rng(0).normal(size=(2, 20, 24)))
    study = dhyper.from_arrays(data, tmp_path / "study", region=1 + np.arange(24) // 4)
    getattr(dhyper, wrapper)(PLAIN).fit(study, store=tmp_path / "model")
    assert not {"scratch", "unfinished.dhyper"} & {path.name for path in (tmp_path / "model").iterdir()}


def test_names_are_literal(tmp_path):
    folder, name = f"memory://{tmp_path.name}", "s[1]*.zar?"
    write(f"{folder}/s1.zarr")
    write(f"{folder}/{name}")
    write(f"{folder}/{name}", X**2, overwrite=True)
    assert values_in(f"{folder}/{name}") == (X**2).tolist()
    assert values_in(f"{folder}/s1.zarr") == X.tolist()


@pytest.mark.parametrize("protocol", ["", "memory://"])
def test_a_second_writer_is_refused(tmp_path, monkeypatch, protocol):
    store, fields, errors = f"{protocol}{tmp_path}/study", writer._write_fields, []
    write(store, -X)
    newcomer = write(tmp_path / "b", X**2, "b")

    def with_rivals(*arguments):
        with ThreadPoolExecutor(1) as pool:
            errors.append(pool.submit(write, store, X**3, overwrite=True).exception())
            errors.append(pool.submit(dhyper.append_subjects, store, newcomer).exception())
        assert values_in(store) == (-X).tolist()
        fields(*arguments)

    monkeypatch.setattr(writer, "_write_fields", with_rivals)
    write(store, overwrite=True)
    assert ["Another job is writing" in str(error) for error in errors] == [True, True]
    assert values_in(store) == X.tolist()


HOLDER = """
import sys, numpy, dhyper
from dhyper.io import writer
writer._write_fields = lambda *_: (print("writing", flush=True), sys.stdin.read())
dhyper.from_arrays([numpy.eye(4)], sys.argv[1])
"""


@pytest.mark.slow
def test_another_process_holds_a_store_until_it_dies(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path / "study"], **pipes) as holder:
        assert holder.stdout.readline().strip() == b"writing"
        with pytest.raises(dhyper.StoreError, match="Another job is writing"):
            write(tmp_path / "study")
        holder.kill()
        holder.wait()
    assert write(tmp_path / "study").bold.shape == (1, 8, 5)


def test_a_writer_on_another_machine_counts_while_it_shows_life(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_BEAT_SECONDS", 0.02)
    store = f"memory://{tmp_path.name}/study"
    other = staging.ObjectLock(staging.Location(f"{store}/unfinished.dhyper"))
    assert other.acquire()
    other._alive.release()  # which only its own machine would see
    with pytest.raises(dhyper.StoreError, match="Another job is writing"):
        write(store)
    other._stop.set()
    monkeypatch.setattr(staging, "_SILENCE_SECONDS", 0.1)
    write(store)
    assert not other.is_held()


@pytest.mark.slow
def test_a_killed_overwrite_leaves_the_old_study_or_the_new(tmp_path):
    write(tmp_path / "study", -X)
    mine, found = plant(tmp_path / "study"), []
    for store in states_when_killed(tmp_path / "study", lambda path: write(path, overwrite=True), 6):
        found.append(values_in(store))
        write(store, overwrite=True)
        assert all_there(store, mine)
        assert not (store / "unfinished.dhyper").exists()
    assert set(map(str, found)) == {str(X.tolist()), str((-X).tolist())}


@pytest.mark.slow
def test_a_killed_append_finishes_when_it_is_called_again(tmp_path):
    write(tmp_path / "study")
    wider = write(tmp_path / "b", np.hstack([X, X]) ** 2, "b")
    for store in states_when_killed(tmp_path / "study", lambda path: dhyper.append_subjects(path, wider), 4):
        assert dhyper.open_study(store).bold.values.shape in [(1, 8, 5), (2, 8, 10)]
        xr.testing.assert_equal(dhyper.append_subjects(store, wider), dhyper.open_study(tmp_path / "study"))
        with pytest.raises(dhyper.InputError, match="already"):
            dhyper.append_subjects(store, wider)


@pytest.mark.parametrize("path", ["../mine", "{}/mine", "link/mine"])
def test_a_journal_is_not_followed_out_of_its_store(tmp_path, path):
    store = shutil.copytree(FIXTURE, tmp_path / "study")
    (tmp_path / "mine").touch()
    (store / "link").symlink_to(tmp_path)
    (store / "unfinished.dhyper").mkdir()
    (store / "unfinished.dhyper/dhyper.json").write_text(
        json.dumps({"steps": [["delete", [path.format(tmp_path)]]]})
    )
    with pytest.raises(dhyper.StoreError, match="leads out of"):
        dhyper.open_study(store)
    assert (tmp_path / "mine").exists()


def test_a_saved_selection_names_any_lost_chunk(tmp_path):
    second_run = np.where(np.arange(8)[:, None] < 4, X**2, np.nan)
    study = dhyper.from_arrays({"a": X, "b": second_run}, tmp_path / "study", run=np.arange(8) // 4)
    part = study.isel(time=slice(4, None))  # b's values, and every t_r, are NaN
    part.to_zarr(store := tmp_path / "part", consolidated=False)
    xr.testing.assert_equal(dhyper.open_study(store), part)
    for name in ("bold", "t_r", "frame_time", "voxel_mean", "voxel_id", "has_time", "label", "time"):
        chunk = max(file for file in (store / name / "c").rglob("*") if file.is_file())
        chunk.rename(tmp_path / "aside")
        with pytest.raises(dhyper.StoreError, match=f"{chunk.relative_to(store).as_posix()} is damaged"):
            dhyper.open_study(store).compute()
        (tmp_path / "aside").rename(chunk)

    part.bold.encoding = {}  # as after arithmetic, or as format 1 saved it: xarray omits b's chunk
    part.to_zarr(store := tmp_path / "plain", consolidated=False)
    xr.testing.assert_equal(dhyper.open_study(store), part)
    (store / "bold/c/0/0/0").unlink()
    with pytest.raises(dhyper.StoreError, match="bold/c/0/0/0 is damaged"):
        dhyper.open_study(store)
