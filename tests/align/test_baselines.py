"""The classical and orthogonal aligners, beyond what test_aligners.py asks of every aligner."""

import dense_family
import numpy as np
import pytest
from aligners import TRAIN, K, Reads, assert_close, assert_matches_dense, planted, rows, with_gaps
from dense import subspace_error

import dhyper
from dhyper import ClassicalHyperalignment, ProcrustesHyperalignment, SharedResponseModel
from dhyper.errors import DataWarning, InputError

DATA = with_gaps(planted((20, 59, 130)))
FIT = rows(DATA, TRAIN)


@pytest.mark.parametrize(
    ("model", "k"),
    [
        (ProcrustesHyperalignment(), 20),
        (SharedResponseModel(n_components=20), 20),
        (SharedResponseModel(n_components=5), 5),
    ],
    ids=str,
)
def test_maps_are_orthogonal(model, k):
    for own in model.fit(FIT).maps_.values:
        assert_close(own.T @ own, np.eye(k))


def test_deterministic_shared_response_matches_the_dense_version():
    model = SharedResponseModel(n_components=K, probabilistic=False, n_iter=4).fit(FIT)
    assert_matches_dense(model, dense_family.Orthogonal(K, n_iter=4).fit(FIT), DATA)


def test_procrustes_undoes_rotations():
    random = np.random.default_rng(0)
    x = random.standard_normal((90, 12))
    data = [x @ np.linalg.qr(random.standard_normal((12, 12)))[0] + 5 * i for i in range(3)]
    shared = ProcrustesHyperalignment().fit([each[:60] for each in data]).transform(data).values
    assert_close(shared, shared[[1, 2, 0]])
    assert_close(np.linalg.norm(shared[0], axis=1), np.linalg.norm(x - x[:60].mean(axis=0), axis=1))


def test_the_probabilistic_model_discounts_a_noisy_subject():
    data = planted((30,) * 3, noise=0.3)
    data["c"] += np.random.default_rng(1).normal(0, 5, data["c"].shape)
    truth = planted((K,), noise=0)["a"]

    weighed, plain = (
        subspace_error(model.fit(data).template_, truth - truth.mean(axis=0))
        for model in (SharedResponseModel(n_components=K, probabilistic=each) for each in (True, False))
    )
    assert weighed < plain / 3


@pytest.mark.parametrize("build", [ProcrustesHyperalignment, SharedResponseModel])
def test_iterating_reads_no_data(build, as_wide):
    reads = Reads(dhyper.simulate(n_subjects=3, n_times=40, n_voxels=50, n_components=K))
    build(n_components=K, n_iter=4).fit(reads.study)
    assert reads.passes == 2


def test_classical_maps_whiten_each_subject():
    data = planted((40, 130, 130), 120)
    model = ClassicalHyperalignment().fit(data)
    assert (model.rank_, model.n_components_, model.ridge_) == (12, K, None)
    shared = model.transform(data).values
    assert_close(shared.mean(axis=0), model.template_)
    for own in shared:
        assert_close(own.T @ own, np.eye(K))


def test_classical_warns_of_a_rank_that_can_match_noise():
    data = planted((70,) * 3, 60)
    with pytest.warns(DataWarning, match="rank 31 is over half"):
        ClassicalHyperalignment(n_components=K, rank=31).fit(data)
    short = np.where(np.arange(60)[:, None] < 15, data["a"], np.nan)
    model = ClassicalHyperalignment(n_components=K, rank=10).fit(data)
    with pytest.warns(DataWarning, match="15 time points of subject 'short'"):
        model.add_subjects({"short": short})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ClassicalHyperalignment(n_components=5, rank=4), "rank must be a whole number from 5"),
        (ProcrustesHyperalignment(n_components=60), "rank is at most"),
        (ProcrustesHyperalignment(n_iter=0), "n_iter must be"),
        (SharedResponseModel(n_components=60), "rank is at most"),
        (SharedResponseModel(probabilistic="no"), "probabilistic must be"),
    ],
    ids=str,
)
def test_bad_parameters_are_refused(model, message):
    with pytest.raises(InputError, match=message):
        model.fit(FIT)


@pytest.mark.parametrize("unit", [1e-12, 1e-4, 1e9])
@pytest.mark.parametrize(
    "model",
    [ProcrustesHyperalignment(), SharedResponseModel(n_components=K)],
    ids=str,
)
def test_the_units_do_not_matter_where_rows_are_missing(model, unit):
    expected = model.fit(FIT).transform(DATA).values
    scaled = {subject: x * unit for subject, x in DATA.items()}
    assert_close(model.fit(rows(scaled, TRAIN)).transform(scaled) / unit, expected)
