"""Alignment by connectivity: an aligner is fitted on each voxel's covariance with the regions' mean time courses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed
from distributed import Future
from sklearn.base import clone

from dhyper.align.base import Aligner, Prepared, check_model_size
from dhyper.align.one_region import BaseAligner
from dhyper.align.piecewise import PiecewiseAlignment
from dhyper.align.regularized import RegularizedHyperalignment
from dhyper.align.voxels import check_atlas
from dhyper.core.arrays import Array, double, like, namespace, single, spread, take, to_host
from dhyper.core.blocks import Block, Stream
from dhyper.core.driver import Fit
from dhyper.core.estimator import as_settings
from dhyper.core.group import sum_up
from dhyper.core.quality import NO_ROW_ID
from dhyper.core.regions import Regions, atlas_of
from dhyper.core.subjects import BlockReader, Data, Labels, Subjects, as_subjects
from dhyper.core.tasks import active_client, persist, share, tree
from dhyper.errors import InputError, StoreError, TooLargeError, held_warnings, listing, warn
from dhyper.guard.marks import seen_rows
from dhyper.store.location import StoreLike
from dhyper.store.model import Model
from dhyper.store.new_store import NewStore, check_target
from dhyper.store.schema import NO_SCAN

_LEAST = 3  # regions, and time points
_SPAN_VOXELS = 65536
_FOLDS = 5

# One subject's (time, target) array; None if its data are not to be read.
TargetSeries = np.ndarray | Future | None


class ConnectivityAlignment(Aligner):
    """Align subjects by how their voxels covary with the regions of an atlas. They need no stimulus in common.

    A voxel's profile is its covariance, within runs, with each region's standardized mean; in a standardized
    study that is their correlation. The estimator is fitted on the profiles, with regions for rows, and its
    maps then apply to time series of the same voxels, less their training means.

    Parameters
    ----------
    estimator : aligner, optional
        Any that has linear maps, or a PiecewiseAlignment of one; not a SearchlightAlignment. By default
        `RegularizedHyperalignment()`. There are fewer components than regions; if piecewise, for each region.

    Attributes
    ----------
    estimator_, template_, maps_, subjects_, n_components_, ridge_, reliability_
    """

    _not_kept = ("mean", "offset", "inverse_offset")  # those of the profiles do not apply to time series

    def __init__(self, estimator: BaseAligner | PiecewiseAlignment | None = None) -> None:
        self.estimator = estimator

    @property
    def estimator_(self) -> BaseAligner | PiecewiseAlignment:
        """The fitted aligner, whose rows are regions. Changing it changes nothing here."""
        model, method = self._fitted, clone(self._method)
        aligner = PiecewiseAlignment(method) if model.state["n_components"].dims else method
        settings = model.settings | aligner._settings(**aligner._stored_parameters())
        aligner._model = model._replace(settings=settings)
        aligner._method = self._method
        return aligner

    @property
    def template_(self) -> xr.DataArray:
        """(region, component): each component's covariance with the regions, which the subjects share."""
        template = self.estimator_.template_
        if "time" not in template.dims:
            return template
        return template.drop_vars(["run", "run_name", "run_row", "t_r", "label"]).rename(time="region")

    @property
    def maps_(self) -> xr.DataArray:
        return self.estimator_.maps_

    @property
    def ridge_(self) -> float | xr.DataArray | None:
        return self.estimator_.ridge_

    @property
    def warnings_(self) -> dict[int, list[str]]:
        """What each region's fit warned of, if the estimator is piecewise."""
        return self.estimator_.warnings_

    @property
    def reliability_(self) -> xr.DataArray:
        """Each component's correlation between subjects over held-out regions, not time points."""
        return self.estimator_.reliability_

    def fit(
        self, X: Data, y: Labels = None, *, store: StoreLike | None = None, overwrite: bool = False
    ) -> Self:
        """Learn each subject's map from a study that has regions. Any rows will do, and `y` is not used.

        With `store`, the model is never whole in memory, and a fit that was stopped resumes. `overwrite` lets
        it replace a finished model.
        """
        if store is not None:
            check_target(store, "model", overwrite=overwrite)
        self._unfitted()
        series = self._as_subjects(X)
        self._check_size(series, None if store is None else NewStore(store, "model", overwrite=True))
        profiles = _read_profiles(series, _targets(series))
        with _about_profiles():
            return super().fit(profiles, store=store, overwrite=overwrite)

    def add_subjects(self, X: Data, y: Labels = None) -> Self:
        """Calibrate new people, from any rows of theirs, against the template. They need the same atlas."""
        model, series = self._fitted, self._as_subjects(X)
        if known := sorted(set(series.ids) & set(self.subjects_)):
            raise InputError(f"The model has subject {listing(known)} already. Select the new ones.")
        check_atlas(model, series)
        profiles = _read_profiles(series, np.array(model.settings["targets"], np.int32))
        with _about_profiles():
            return super().add_subjects(profiles)

    def _unfitted(self) -> BaseAligner | PiecewiseAlignment:
        estimator = RegularizedHyperalignment() if self.estimator is None else self.estimator
        method = estimator._unfitted_method() if isinstance(estimator, PiecewiseAlignment) else estimator
        if not isinstance(method, BaseAligner) or not method._has_voxel_maps():
            raise InputError(
                f"estimator must be an aligner with linear maps, such as RegularizedHyperalignment(), or a "
                f"PiecewiseAlignment of one, not {estimator!r}. Only a linear map that is learned on profiles "
                "carries over to time series, and searchlights are not supported."
            )
        return estimator

    def _unfitted_method(self) -> BaseAligner:
        return self._unfitted()._unfitted_method()

    def _stored_parameters(self) -> dict[str, Any]:
        return {"estimator": as_settings(self._unfitted())}

    def _as_subjects(self, X: Data, y: Labels = None, method: BaseAligner | None = None) -> Subjects:
        return as_subjects(X, ragged=True)

    def _regions(self, subjects: Subjects, model: Model | None) -> Regions:
        with held_warnings():  # of another atlas, which add_subjects has told of already
            return (self._unfitted() if model is None else self.estimator_)._regions(subjects, model)

    def _with_regions(self, state: xr.Dataset, prepared: Prepared) -> xr.Dataset:
        return self._unfitted()._with_regions(state, prepared)

    def _prepare(self, subjects: Subjects, *, stored: bool = False, reading: bool = True) -> Prepared:
        """Time series are not read here: profiles of the right shape stand in for theirs."""
        if isinstance(subjects, _Profiles):
            return super()._prepare(subjects, stored=stored, reading=reading)
        targets, n = _targets(subjects), len(subjects.ids)
        unread = _as_profiles(subjects, targets, np.ones((n, targets.size), bool), [None] * n)
        prepared = super()._prepare(unread, stored=stored, reading=False)
        return replace(prepared, source=replace(prepared.source, passes=1))

    def _check_size(self, series: Subjects, new_store: NewStore | None) -> None:
        """Refuse now what would be too large after the first pass. Other faults are told in the profiles' terms."""
        try:
            with held_warnings():
                work = self._prepare(series, reading=False).schedule
            check_model_size(work, new_store, "Pass store= to fit, or fewer components.")
        except InputError as error:
            if isinstance(error, TooLargeError):
                raise

    def _with_subjects(
        self, model: Model, prepared: Prepared, fit: Fit, seen: Mapping[str, Any], *, lazy: bool
    ) -> Model:
        """The maps are those of the profiles. The means, the offsets and the rows seen are those of the time series."""
        profiles = cast(_Profiles, prepared.subjects)
        sizes = {"subject": len(profiles.ids), **model.state["n_components"].sizes}
        sizes["component"] = fit.by_subject.sizes["component"]
        offset = xr.Variable(tuple(sizes), np.broadcast_to(0.0, tuple(sizes.values())))
        model = model._replace(settings=model.settings | {"targets": profiles.coords["time"].values.tolist()})
        return super()._with_subjects(
            model, prepared, fit, {**profiles.of_series, "offset": offset}, lazy=lazy
        )

    def _checked_part(self, part: xr.Dataset, prepared: Prepared, model: Model) -> xr.Dataset:
        return PiecewiseAlignment()._checked_part(part, prepared, model) if prepared.regions.dim else part


@contextmanager
def _about_profiles() -> Iterator[None]:
    """Say in an aligner's messages what its rows are."""
    preface = "On the connectivity profiles, which have a region for each row or time point: "
    try:
        with held_warnings() as messages:
            yield
    except StoreError:
        raise
    except InputError as error:
        raise type(error)(f"{preface}{error}") from None
    for message in messages:
        warn(preface + message)


@dataclass(frozen=True)
class _Profiles(Subjects):
    """Subjects with a row for each target region."""

    # The model's arrays that describe the time series: their `mean`, and those of the leak guard.
    of_series: Mapping[str, tuple[tuple[str, ...], np.ndarray]] = field(default_factory=dict)


def _targets(series: Subjects) -> np.ndarray:
    return np.setdiff1d(atlas_of(series, "ConnectivityAlignment"), [0]).astype(np.int32)


def _read_profiles(series: Subjects, targets: np.ndarray) -> _Profiles:
    """Average the target regions, in one pass. The profiles are then made block by block, as they are read."""
    if targets.size < _LEAST:
        raise InputError(
            f"Profiles need at least {_LEAST} regions, and there are {targets.size}. Use a finer atlas."
        )
    ids = np.array(series.ids, object)
    region = atlas_of(series, "ConnectivityAlignment")
    if (short := series.has_time.sum(axis=1) < _LEAST).any():
        raise InputError(f"Subject {listing(ids[short])} has too few time points. Leave the subject out.")
    seen = seen_rows(series)
    target_of = np.where(np.isin(region, targets), np.searchsorted(targets, region), -1).astype(np.int32)
    weights, means, has_target = _average_regions(series, target_of, targets.size)
    if (few := has_target.sum(axis=1) < _LEAST).any():
        raise InputError(
            f"Subject {listing(ids[few])} has fewer than {_LEAST} of the regions, which are "
            f"{listing(targets)}. Check the atlas against the mask, or leave the subject out."
        )
    if (lacking := ~has_target).any():
        warn(
            f"Region {listing(targets[lacking.any(axis=0)])} is absent or flat in subject "
            f"{listing(ids[lacking.any(axis=1)])}, whose profiles go without it."
        )
    return replace(
        _as_profiles(series, targets, has_target, weights),
        identity=(series.token(), series.coords["run"].values, target_of),
        of_series=seen | {"mean": (("subject", "voxel"), means)},
    )


def _as_profiles(
    series: Subjects, targets: np.ndarray, has_target: np.ndarray, weights: list[TargetSeries]
) -> _Profiles:
    """The subjects whose profiles are the products of their time series with their `weights`."""
    dims, n = ("subject", "time"), targets.size
    coords = series.coords.drop_dims("time").assign_coords(
        time=targets,
        # Tuning holds out whole runs. These make it hold out regions from all over the brain.
        run=("time", (np.arange(n) % _FOLDS + 1).astype(np.int32)),
        run_name=("time", np.full(n, "regions", object)),
        run_row=("time", np.arange(n, dtype=np.int32)),
        t_r=("time", np.full(n, np.nan)),
        has_time=(dims, has_target),
        label=(dims, np.broadcast_to(targets.astype(str).astype(object), has_target.shape)),
        scan_id=(dims, np.full(has_target.shape, NO_SCAN)),
        frame=(dims, np.zeros(has_target.shape, np.int32)),
        row_id=(dims, np.full(has_target.shape, NO_ROW_ID)),
    )
    data: list[Stream] = [_ProfileStream(series, index, own, n) for index, own in enumerate(weights)]
    return _Profiles(coords, data, series.identity, series.numbered)


def _average_regions(
    series: Subjects, target_of: np.ndarray, n_targets: int
) -> tuple[list[TargetSeries], np.ndarray, np.ndarray]:
    """Each subject's weights over time, which a cluster keeps; its voxels' means; and which targets it has."""
    results = []
    shared = share(target_of)
    run = series.coords["run"].values
    for index, source in enumerate(series.data):
        readers = [series.reader(index, source.columns(span)) for span in source.spans(_SPAN_VOXELS)]
        sums = tree(sum_up, [delayed(_sum_regions)(reader, shared, n_targets) for reader in readers])
        weights = delayed(_standardize)(sums, run[series.has_time[index]])
        results += [weights, delayed(_means_and_targets)(sums, weights)]
    held = persist(results, "Averaging regions")
    client = active_client()
    means, has_target = zip(*(client.gather(held[1::2]) if client else held[1::2]), strict=True)
    return held[::2], np.array(means), np.array(has_target)


def _sum_regions(reader: BlockReader, target_of: np.ndarray, n_targets: int) -> tuple[np.ndarray, ...]:
    """Over each target's centred voxels: their sum in each row, and of their squares. Then the voxels' means."""
    sums = np.zeros((reader.rows.sum(), n_targets + 1))
    energy = np.zeros(n_targets + 1)
    means = np.zeros(target_of.size)
    for columns, x, _ in reader.cells():
        xp, own = namespace(x), target_of[columns]  # -1, for no target, counts in a spare last column
        order = np.argsort(own, kind="stable")
        numbers, starts = np.unique(own[order], return_index=True)
        for number, places in zip(numbers, np.split(order, starts[1:]), strict=True):
            values = double(take(x, places, 1))
            mean = xp.mean(values, axis=0)
            values = values - mean
            sums[:, number] += to_host(xp.sum(values, axis=1))
            energy[number] += float(xp.sum(values * values))
            means[columns[places]] = to_host(mean)
    return sums[:, :-1], energy[:-1], means


def _standardize(totals: tuple[np.ndarray, ...], run: np.ndarray) -> np.ndarray:
    """(row, target) weights that give covariances within runs; zero for a target that is absent or flat."""
    sums, energy = totals[0].copy(), totals[1]
    for number in np.unique(run):
        sums[run == number] -= sums[run == number].mean(axis=0)
    squares = (sums**2).sum(axis=0)
    scale = np.where(squares > 1e-10 * energy, np.sqrt(squares * len(sums)), np.inf)
    return (sums / scale).astype(np.float32)


def _means_and_targets(totals: tuple[np.ndarray, ...], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return totals[2], np.count_nonzero(weights, axis=0) > 0


class _ProfileStream(Stream):
    """One subject's (target, voxel) profiles. Each block is made from the time series when it is loaded."""

    def __init__(self, subjects: Subjects, index: int, weights: TargetSeries, n_targets: int) -> None:
        source = subjects.data[index]
        widths = tuple(np.diff(source.edges).tolist())
        super().__init__(
            self._block, widths, max(source.n_rows, n_targets), held=source.held, on_card=source.on_card
        )
        self._subjects, self._index, self._weights = subjects, index, weights

    def _block(self, index: int) -> Delayed:
        reader = self._subjects.reader(self._index, slice(*self.edges[index : index + 2]))
        return delayed(_profile_block)(reader, share(self._weights))


def _profile_block(reader: BlockReader, weights: np.ndarray) -> Block:
    def load() -> Array:
        for columns, x, means in reader.cells():
            centred = single(x - means)
            return spread(
                like(weights, centred).T @ centred, np.isin(range(reader.start, reader.stop), columns), 1
            )
        return np.zeros((weights.shape[1], reader.stop - reader.start), np.float32)

    return Block(load, reader.start, reader.stop)
