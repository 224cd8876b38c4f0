"""Plans against the fits that they describe. benchmarks/planning.py measures their peak memory."""

from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.base import clone
from sklearn.decomposition import PCA

import dhyper
from dhyper import InputError, TooLargeError, plan
from dhyper.cli.main import main
from dhyper.core import features, searchlights
from dhyper.core.memory import active_workers
from dhyper.core.progress import listening
from dhyper.ensemble import samples
from dhyper.store import geometry
from dhyper.store import study as study_store
from dhyper.store.array import StoredArray

pytestmark = pytest.mark.filterwarnings("ignore::dhyper.errors.DataWarning")

S, T, V, WIDTH = 3, 120, 3072, 512
SAMPLE = 4 * T * WIDTH  # the block of each subject that the leak guard reads
DEPLOY = Path(__file__).parent.parent / "deploy"
FIXED = {"n_components": 12, "ridge": 1.0}
PLAIN = dhyper.RegularizedHyperalignment(**FIXED)
DESIGN = pd.DataFrame(np.random.default_rng(0).standard_normal((T, 20))).add_prefix("c")
ESTIMATORS = {  # with the passes that each takes
    "regularized": (PLAIN, 2),
    "incremental": (clone(PLAIN).set_params(solver="incremental"), 2),
    "classical": (dhyper.ClassicalHyperalignment(n_components=6), 2),
    "kernel": (dhyper.KernelHyperalignment(n_components=12), 2),
    "generalized": (dhyper.GeneralizedHyperalignment(lambda x: np.hstack([x, x**2]), **FIXED), 2),
    "transformer": (dhyper.GeneralizedHyperalignment(PCA(20, svd_solver="full"), **FIXED), 2),
    "discriminant": (dhyper.LocalDiscriminantHyperalignment(), 2),
    "procrustes": (dhyper.ProcrustesHyperalignment(), 2),
    "srm": (dhyper.SharedResponseModel(), 2),
    "deep": (dhyper.DeepHyperalignment(**FIXED, n_rounds=0), 2),
    "piecewise": (dhyper.PiecewiseAlignment(PLAIN), 1),
    "piecewise-procrustes": (dhyper.PiecewiseAlignment(dhyper.ProcrustesHyperalignment()), 1),
    "piecewise-kernel": (dhyper.PiecewiseAlignment(dhyper.KernelHyperalignment(gamma=1e-3, **FIXED)), 1),
    "connectivity": (dhyper.ConnectivityAlignment(dhyper.SharedResponseModel(n_components=5)), 3),
    "connectivity-piecewise": (
        dhyper.ConnectivityAlignment(dhyper.PiecewiseAlignment(clone(PLAIN).set_params(n_components=4))),
        2,
    ),
    "searchlight": (dhyper.SearchlightAlignment(radius=5.0, n_iter=1), 3),
    "glm": (dhyper.GLM(), 1),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("planning") / "study.zarr"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(study_store, "CHUNK_BYTES", 4 * T * WIDTH)
        dhyper.simulate(path, n_subjects=S, n_times=T, n_voxels=V, n_components=12, noise=1.0)
    return path


@pytest.fixture(scope="module")
def study(store):
    """Six blocks of a volume. The last is outside the atlas, and the rest has 10 regions."""
    opened, columns = dhyper.open_study(store), np.arange(V, dtype="int32")
    assert opened["bold"].chunks[2] == (WIDTH,) * 6
    return opened.assign_coords(
        geometry=("subject", np.full(S, geometry.volume((12, 16, 16), np.diag([3.0, 3, 3, 1])), object)),
        voxel_region=("voxel", np.where(columns < V - WIDTH, columns // 256 + 1, 0).astype("int32")),
        label=(("subject", "time"), np.tile((np.arange(T) % 6).astype(str).astype(object), (S, 1))),
    )


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of the fMRI from its store."""
    sizes, read = [], StoredArray.__getitem__

    def counted(array, key):
        values = read(array, key)
        if array.name == "bold":
            sizes.append(values.nbytes)
        return values

    monkeypatch.setattr(StoredArray, "__getitem__", counted)
    return sizes


def on_disk(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def planned_and_read(estimator, data, reads, y=None, **options):
    found = plan(estimator, data, y, **options)
    assert not reads
    clone(estimator).fit(data, y, **options)
    return found, sum(reads)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.slow
def test_reads_and_model_size_are_those_of_the_fit(name, study, reads, tmp_path, monkeypatch):
    monkeypatch.setattr(searchlights, "_TILE_CELLS", T * V // 4)
    (estimator, passes), model = ESTIMATORS[name], tmp_path / "model.zarr"
    if name == "deep":
        pytest.importorskip("torch")
    found, read = planned_and_read(estimator, study, reads, DESIGN if name == "glm" else None, store=model)
    assert (found.passes, found.bytes_read) == (passes, read)
    if name == "searchlight":  # tiles overlap, and share blocks
        assert read > passes * study["bold"].nbytes
    else:
        assert passes - 1 < (read - S * SAMPLE) / study["bold"].nbytes <= passes
    # Masks and ids compress, which the plan does not count on.
    assert on_disk(model) <= found.model_bytes <= 1.15 * on_disk(model) + 200_000


def test_tuning_reads_nothing_and_stays_within_the_planned_size(study, reads, tmp_path):
    found, read = planned_and_read(dhyper.RegularizedHyperalignment(), study, reads, store=tmp_path / "m")
    assert found.bytes_read == read == 2 * study["bold"].nbytes + S * SAMPLE
    assert on_disk(tmp_path / "m") < found.model_bytes
    assert "may be 100" in found.notes[0]


@pytest.mark.parametrize(
    ("selection", "share"),
    [({"time": slice(60)}, 1), ({"subject": [0, 2]}, 2 / 3), ({"voxel": slice(100, 900)}, 1 / 3)],
)
def test_a_selection_costs_the_chunks_that_it_touches(selection, share, study, reads):
    found, read = planned_and_read(PLAIN, study.isel(selection), reads)
    sampled = found.steps.loc["Checking for leaks", "bytes_read"]
    assert found.bytes_read - sampled == round(2 * share * study["bold"].nbytes)
    assert found.bytes_read == pytest.approx(read, rel=0.01)  # chunks cut unevenly are costed by their width


def test_a_block_without_present_voxels_is_not_read(study, reads):
    has_voxel = np.ones((S, V), bool)
    has_voxel[1, : WIDTH + 9] = False
    found, read = planned_and_read(
        PLAIN, study.assign_coords(has_voxel=(("subject", "voxel"), has_voxel)), reads
    )
    assert found.bytes_read == read == 2 * (study["bold"].nbytes - 4 * T * WIDTH) + S * SAMPLE


def test_the_randomized_decomposition_takes_two_more_passes(study, reads):
    estimator = clone(PLAIN).set_params(rank=12, solver="randomized")
    with dask.config.set({"dhyper.task-memory": 5_000_000}):
        found, read = planned_and_read(estimator, study, reads)
    assert (found.passes, found.bytes_read) == (4, read)


def test_features_too_large_to_keep_are_made_in_each_pass(study, reads, monkeypatch):
    monkeypatch.setattr(features, "KEPT_BYTES", 0)
    found, read = planned_and_read(dhyper.GeneralizedHyperalignment(np.tanh, **FIXED), study, reads)
    assert (found.passes, found.bytes_read) == (4, read)


@pytest.mark.parametrize("setting", [{"dhyper.task-memory": "5MB"}, {"dhyper.client-memory": "1400kB"}])
def test_regions_are_read_as_memory_allows(setting, study, reads, tmp_path):
    """Under the first setting the merged region is streamed; under the second, each task reads for itself."""
    merged = study.assign_coords(voxel_region=study["voxel_region"].where(lambda r: (r == 0) | (r > 4), 1))
    with dask.config.set(setting):
        found, read = planned_and_read(dhyper.PiecewiseAlignment(PLAIN), merged, reads, store=tmp_path / "m")
    assert found.bytes_read == read > study["bold"].nbytes


@pytest.mark.parametrize("kept", [0, 2**30])
@pytest.mark.parametrize("estimator", [dhyper.MultiRegionEnsemble(3), dhyper.MultiRegionClassifier(cv=2)])
def test_region_ensembles(estimator, kept, study, reads, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_KEPT_BYTES", kept)
    table, region = dhyper.to_samples(study)[:, : 2 * WIDTH], np.arange(2 * WIDTH) // 64 + 1
    found = plan(estimator, table, region=region)
    assert not reads
    clone(estimator).fit(table, region=region).save(tmp_path / "m")
    guard = 0.5 * isinstance(estimator, dhyper.MultiRegionClassifier)  # the first of two blocks
    assert found.bytes_read == sum(reads) == table.nbytes * (guard + (1 if kept else 4))
    assert on_disk(tmp_path / "m") <= found.model_bytes <= 1.15 * on_disk(tmp_path / "m") + 200_000


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("setting", ["dhyper.task-memory", "dhyper.client-memory"])
def test_plan_and_fit_refuse_alike_and_at_once(name, setting, study, reads):
    estimator, y = ESTIMATORS[name][0], DESIGN if name == "glm" else None
    with dask.config.set({setting: 2000}):
        with pytest.raises(TooLargeError) as planned:
            plan(estimator, study, y)
        with pytest.raises(TooLargeError) as fitted:
            clone(estimator).fit(study, y)
    assert str(planned.value) == str(fitted.value)
    # A fit learns how many features there are, and so the model's size, by making them.
    assert not reads or (hasattr(estimator, "feature_map") and setting == "dhyper.client-memory")


def test_a_full_disk_is_refused_and_nothing_is_written(study, tmp_path, monkeypatch):
    plan(PLAIN, study, store=tmp_path / "m")
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 1000}))
    with pytest.raises(TooLargeError, match="larger disk"):
        plan(PLAIN, study, store=tmp_path / "m")
    assert plan(PLAIN, study, store=True).passes == 2
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def long():
    return dhyper.simulate(n_subjects=20, n_times=8000, n_voxels=20_000, n_components=5)


def test_the_solver_and_not_the_workers_decides_the_route(long):
    roomy, small = (plan(PLAIN, long, store=True, memory_limit=size) for size in ("12GB", "2GB"))
    exact = plan(clone(PLAIN).set_params(solver="exact"), long, store=True, memory_limit="12GB")
    assert (roomy.passes, small.passes, exact.passes) == (4, 4, 2)
    assert small.peak_memory < 2e9 < 56 * 8000**2 < exact.peak_memory < 12e9


def test_a_refusal_names_a_worker_that_would_do(long):
    exact = clone(PLAIN).set_params(solver="exact")
    with pytest.raises(TooLargeError, match="worker of 4720MB"):
        plan(exact, long, store=True, memory_limit="2GB")
    with pytest.raises(TooLargeError, match="worker of 4780MB"):
        plan(exact, long, store=True, memory_limit="4720MB")
    assert "Memory is tight" in plan(exact, long, store=True, memory_limit="4780MB").notes[0]


def test_a_plan_warns_of_workers_too_small_for_torch(study):
    found = plan(ESTIMATORS["deep"][0], study, memory_limit="400MB")
    assert found.peak_memory > 400e6
    assert "run out of memory" in repr(found)


def test_a_workers_memory_does_not_grow_with_the_study():
    shapes = [(16, 70_000), (64, 280_000)]
    studies = [dhyper.simulate(n_subjects=s, n_times=1000, n_voxels=v, n_components=5) for s, v in shapes]
    small, large = (plan(PLAIN, each, store=True, memory_limit="4GB") for each in studies)
    assert large.steps["bytes_read"].iloc[:-1].sum() == 16 * small.steps["bytes_read"].iloc[:-1].sum()
    assert large.peak_memory < 1.1 * small.peak_memory


def test_the_active_cluster_is_asked_and_given_no_work(client, study):
    limit = min(each["memory_limit"] for each in client.scheduler_info()["workers"].values())
    assert active_workers()[:3] == (2, 1, limit)
    steps = []
    with listening(lambda step, *_: steps.append(step)):
        found = [
            plan(each, study, DESIGN if name == "glm" else None) for name, (each, _) in ESTIMATORS.items()
        ]
    assert not steps
    assert "2 workers, with 1 thread" in repr(found[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": "lots"}, "a size such as"),
        ({"memory_limit": 4}, "idle worker"),
        ({"n_workers": 4}, "memory_limit too"),
        ({"memory_limit": "4GB", "threads_per_worker": 0}, "whole number"),
        ({"region": [1]}, "takes no region"),
        ({"estimator": dhyper.RegularizedHyperalignment}, "plan takes an aligner"),
        ({"estimator": dhyper.RegularizedHyperalignment(ridge=-1)}, "ridge must be"),
        ({"estimator": dhyper.MultiRegionEnsemble(2)}, "to_samples"),
        ({"study": [np.ones((5, 5))] * 2}, "plan takes a study"),
    ],
)
def test_bad_input(options, message, study):
    with pytest.raises(InputError, match=message):
        plan(**{"estimator": PLAIN, "study": study} | options)


def command(*arguments):
    result = CliRunner().invoke(main, ["plan", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ([], "this process"),
        (
            ["--workers", 40, "--memory-limit", "8GiB", "--threads", 2],
            "40 workers, with 2 threads and 8.00 GiB",
        ),
        (
            ["--workers", 16, "--cluster", "slurm", "--cluster-config", DEPLOY / "hpc/jobqueue.yaml"],
            "16 workers, with 1 thread and 4.00 GiB",
        ),
        (
            [
                "--workers",
                5,
                "--cluster",
                "kubernetes",
                "--cluster-config",
                DEPLOY / "kubernetes/cluster.yaml",
            ],
            "5 workers, with 1 thread and 3.71 GiB",
        ),
    ],
)
def test_the_command_starts_no_worker(options, workers, store, reads, monkeypatch):
    monkeypatch.delattr("dhyper.cli.cluster.Compute.running")
    status, output = command(store, "--method", "srm", "--n-components", 5, "--hold-out-runs", 2, *options)
    assert status == 0
    assert workers in output
    assert "SharedResponseModel(n_components=5)" in output
    assert "Read         9.14 MiB" in output
    assert not reads


def test_the_command_asks_a_scheduler(store, cluster):
    assert "2 workers" in command(store, "--scheduler", cluster.scheduler_address)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--threads", 2], "--threads describes"),
        (["--hold-out-runs", "1,2"], "every run"),
        (["--workers", 2, "--cluster", "kubernetes"], "DaskCluster manifest"),
        (["--workers", 2, "--cluster", "slurm"], "cores and memory"),
        (["--workers", 1, "--memory-limit", "300MB", "--threads", 64], "more memory or fewer threads"),
    ],
)
def test_the_command_refuses_in_one_line(options, message, store):
    status, output = command(store, *options)
    assert status
    assert message in output
    assert output.count("\n") == 1


def test_the_command_refuses_the_folders_that_align_does(store, tmp_path):
    (tmp_path / "notes").touch()
    for out, message in ((tmp_path / "notes", "is a file"), (store, "inside the study store")):
        status, output = command(store, out)
        assert status
        assert message in output
