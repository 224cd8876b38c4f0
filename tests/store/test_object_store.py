"""Stores on S3, against a server of our own on loopback."""

import os
from uuid import uuid4

import fsspec
import numpy as np
import pytest
import xarray as xr
from image_files import save, series

import dhyper
from dhyper.io import writer
from dhyper.store.location import Location
from dhyper.store.new_store import NewStore


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": nowhere,
            "AWS_SHARED_CREDENTIALS_FILE": nowhere,
            "no_proxy": "127.0.0.1",
        }.items():
            patch.setenv(name, value)
        server.start()
        try:
            endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            patch.setitem(
                fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
            )
            yield fsspec.filesystem("s3", use_listings_cache=False)
        finally:
            server.stop()


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid4().hex)
    return f"s3://{name}"


@pytest.mark.filterwarnings("ignore::dhyper.DataWarning")  # the data are noise
def test_a_study_and_a_model_live_in_a_bucket(s3, bucket, tmp_path, monkeypatch):
    images = {name: save(tmp_path / f"{name}.nii", series(seed)) for seed, name in enumerate("ab")}
    url, first = f"{bucket}/study.zarr", {"a": images["a"]}
    with monkeypatch.context() as patch:
        patch.setattr(NewStore, "put", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dhyper.from_images(first, url)
    with pytest.raises(dhyper.StoreError, match="unfinished"):
        dhyper.open_study(url)
    with monkeypatch.context() as patch:
        patch.delattr(writer, "_write_shard")  # resuming has nothing left to write
        dhyper.from_images(first, url)
    with pytest.raises(FileExistsError):
        dhyper.from_images(first, url)

    study = dhyper.append_subjects(url, dhyper.from_images({"b": images["b"]}, tmp_path / "b"))
    local = dhyper.from_images(images, tmp_path / "both")
    xr.testing.assert_equal(study.compute(), local.compute())
    assert [path.rpartition("/")[2] for path in s3.ls(bucket)] == ["study.zarr"]
    assert not s3.exists(f"{url}/scratch")

    model = dhyper.RegularizedHyperalignment(n_components=2, ridge=1.0)
    expected = model.fit(local).maps_.values
    model.fit(study, store=f"{bucket}/model.zarr")
    np.testing.assert_allclose(dhyper.load_model(f"{bucket}/model.zarr").maps_, expected, atol=1e-6)

    s3.rm(f"{url}/bold/c/1/0/0")
    with pytest.raises(dhyper.StoreError, match="bold/c/1/0/0 is damaged"):
        study.bold.compute()


def test_names_are_literal_and_appending_moves_no_one(s3, bucket, tmp_path, monkeypatch):
    x = np.random.default_rng(0).normal(size=(6, 4))
    neighbour, url = dhyper.from_arrays({"a": x}, f"{bucket}/s1.zarr"), f"{bucket}/s[1].zarr"
    dhyper.from_arrays({"a": -x}, url)
    s3.pipe_file(f"{url}/bold/notes.txt", b"mine")
    with monkeypatch.context() as patch:  # stopped after the old chunks have gone
        patch.setattr(Location, "move", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            dhyper.from_arrays({"a": x[:, :2]}, url, overwrite=True)
    assert dhyper.open_study(url).bold.values.shape == (1, 6, 2)

    before = s3.info(f"{url}/bold/c/0/0/0")
    study = dhyper.append_subjects(url, dhyper.from_arrays({"b": x**2}, tmp_path / "b"))
    assert s3.info(f"{url}/bold/c/0/0/0") == before
    assert np.isnan(study.bold.values[:, 0]).tolist() == [[False, False, True, True], [False] * 4]
    assert s3.cat_file(f"{url}/bold/notes.txt") == b"mine"
    assert np.isfinite(neighbour.bold.values).all()
