"""Alignment by connectivity."""

import json
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import numpy as np
import xarray as xr
from dask.tokenize import tokenize
from sklearn.base import clone

from dhyper._version import __version__
from dhyper.align.base import Aligner
from dhyper.align.pieces import OFFSETS, described, is_linear, revived
from dhyper.align.piecewise import PiecewiseAlignment, check_size, model_bytes, with_regions
from dhyper.align.regularized import RegularizedHyperalignment
from dhyper.align.summarised import SummarisedAligner
from dhyper.align.voxels import check_atlas
from dhyper.core.batching import regions_of
from dhyper.core.maps import check_model_size
from dhyper.core.profiles import as_profiles, profile_subjects
from dhyper.core.subjects import Subjects, as_subjects
from dhyper.errors import InputError, TooLargeError, held_warnings, listing, warn
from dhyper.guard.marks import seen_rows
from dhyper.store.location import StoreLike
from dhyper.store.model import Model, read_model, write_model
from dhyper.store.new_store import NewStore, check_target

_LEAST = 3  # regions, and time points
_OWN = ("estimator", "parameters", "numbered")  # settings that are not the inner aligner's


class ConnectivityAlignment(Aligner):
    """Align subjects by how their voxels covary with the regions of an atlas. They need no stimulus in common.

    A voxel's profile is its covariance, within runs, with each region's standardized mean; in a standardized
    study that is their correlation. The estimator is fitted on the profiles, with regions for rows, and its
    maps then apply to time series of the same voxels, less their training means.

    Parameters
    ----------
    estimator : aligner, optional
        Any that has linear maps, or a PiecewiseAlignment of one. By default `RegularizedHyperalignment()`.
        There are fewer components than regions; in a PiecewiseAlignment, for each region.

    Attributes
    ----------
    estimator_, template_, maps_, subjects_, n_components_, ridge_, reliability_
    """

    def __init__(self, estimator: Any = None) -> None:
        self.estimator = estimator

    @property
    def estimator_(self) -> Any:
        """The fitted aligner, whose rows are regions. Changing it changes nothing here."""
        model, aligner = self._fitted, clone(self._prototype)
        aligner._model = model._replace(settings=model.settings | model.settings["inner"])
        if isinstance(aligner, PiecewiseAlignment):
            aligner._prototype = aligner._unfitted()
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
    def ridge_(self) -> float | None:
        return self.estimator_.ridge_

    @property
    def warnings_(self) -> dict[int, list[str]]:
        """What each region's fit warned of, if the estimator is piecewise."""
        return self.estimator_.warnings_

    @property
    def reliability_(self) -> xr.DataArray:
        """Each component's correlation between subjects over held-out regions, not time points."""
        return self.estimator_.reliability_

    def fit(self, X: Any, y: Any = None, *, store: StoreLike | None = None, overwrite: bool = False) -> Self:
        """Learn each subject's map from a study that has regions. Any rows will do, and `y` is not used.

        With `store`, the model is never whole in memory, and a fit that was stopped resumes. `overwrite` lets
        it replace a finished model.
        """
        if store is not None:
            check_target(store, "model", overwrite=overwrite)
        prototype, subjects = clone(self._unfitted()), self._subjects(X)
        targets = np.array(list(regions_of(subjects, "ConnectivityAlignment")), np.int32)
        parameters = json.loads(json.dumps(self._stored_parameters(), default=lambda value: value.tolist()))
        _check_size(
            prototype, subjects, targets, None if store is None else NewStore(store, "model", overwrite=True)
        )
        profiles, means = _profiles(subjects, targets)
        with ExitStack() as stack:
            new_store = None
            if store is not None:
                key = tokenize(profiles.token(), __version__)
                new_store = stack.enter_context(NewStore(store, "model", overwrite=overwrite, resume_key=key))
            inner_store = (new_store.scratch / "profiles").url if new_store else None
            inner = _on_profiles(clone(prototype).fit, profiles, store=inner_store, overwrite=True)._fitted
            settings = inner.settings | {
                "estimator": type(self).__name__,
                "parameters": parameters,
                "numbered": subjects.numbered,
                "inner": {name: inner.settings[name] for name in _OWN},
                "targets": targets.tolist(),
            }
            model = Model(settings, inner.state, [_for_series(inner.parts[0], subjects, means)])
            self._model = read_model(write_model(new_store, model)) if new_store else model
        self._prototype = prototype
        return self

    def add_subjects(self, X: Any, y: Any = None) -> Self:
        """Calibrate new people, from any rows of theirs, against the template. They need the same atlas."""
        model, subjects = self._fitted, self._subjects(X)
        if known := sorted(set(subjects.ids) & set(self.subjects_)):
            raise InputError(f"The model has subject {listing(known)} already. Select the new ones.")
        check_atlas(model, subjects)
        profiles, means = _profiles(subjects, np.array(model.settings["targets"], np.int32))
        grown = _on_profiles(self.estimator_.add_subjects, profiles)._fitted
        self._model = grown._replace(
            settings=grown.settings | {name: model.settings[name] for name in _OWN},
            parts=[*model.parts, _for_series(grown.parts[-1], subjects, means)],
        )
        return self

    def transform(
        self, X: Any, *, min_coverage: float = 0.9, check_scale: bool = True, check_people: bool = True
    ) -> xr.DataArray:
        """Map time series of known subjects into the shared space, as any aligner does. X needs no atlas."""
        shared = super().transform(
            X, min_coverage=min_coverage, check_scale=check_scale, check_people=check_people
        )
        return with_regions(shared, self._fitted) if "component_region" in self._fitted.state else shared

    def _subjects(self, X: Any, y: Any = None) -> Subjects:
        return as_subjects(X, ragged=True)

    def _unfitted(self) -> Any:
        estimator = RegularizedHyperalignment() if self.estimator is None else self.estimator
        core = estimator._unfitted() if isinstance(estimator, PiecewiseAlignment) else estimator
        if not isinstance(core, SummarisedAligner) or not is_linear(core):
            raise InputError(
                f"estimator must be an aligner with linear maps, such as RegularizedHyperalignment(), or a "
                f"PiecewiseAlignment of one, not {estimator!r}. Only a linear map that is learned on profiles "
                "carries over to time series."
            )
        return estimator

    def _stored_parameters(self) -> dict[str, Any]:
        return {"estimator": described(self._unfitted())}

    def _restore(self, feature_map: Any) -> None:
        self.estimator = revived(self._fitted.settings["parameters"]["estimator"], feature_map)
        self._prototype = clone(self.estimator)

    def _to_shared(self, subjects: Subjects, min_coverage: float) -> tuple[Any, np.ndarray]:
        return self.estimator_._to_shared(subjects, min_coverage)

    def _to_voxels(self, shared: Any, subjects: list[str]) -> Any:
        return self.estimator_._to_voxels(shared, subjects)


def unread_profiles(subjects: Subjects, targets: np.ndarray) -> Subjects:
    """Subjects with the profiles' shape, for sizing their fit before the pass that makes them."""
    n = len(subjects.ids)
    return replace(
        as_profiles(subjects, targets, np.ones((n, targets.size), bool), [None] * n), guarded=False
    )


def _check_size(prototype: Any, subjects: Subjects, targets: np.ndarray, new_store: NewStore | None) -> None:
    """Refuse now what would be too large after the first pass. Other faults are told in the profiles' terms."""
    profiles = unread_profiles(subjects, targets)
    try:
        with held_warnings():
            if isinstance(prototype, PiecewiseAlignment):
                columns = regions_of(subjects, "ConnectivityAlignment")
                check_size(model_bytes(prototype._unfitted(), profiles, columns), new_store)
            else:
                _, source, needs = prototype._admit(profiles)
                needs.routes(source.subjects)
                output = prototype._output(needs.components or needs.most_components)
                check_model_size(
                    source.subjects, output, new_store, "Pass store= to fit, or fewer components."
                )
    except InputError as error:
        if isinstance(error, TooLargeError):
            raise


def _profiles(subjects: Subjects, targets: np.ndarray) -> tuple[Subjects, np.ndarray]:
    if targets.size < _LEAST:
        raise InputError(
            f"Profiles need at least {_LEAST} regions, and there are {targets.size}. Use a finer atlas."
        )
    subject_ids = np.array(subjects.ids, object)
    if (short := subjects.has_time.sum(axis=1) < _LEAST).any():
        raise InputError(
            f"Subject {listing(subject_ids[short])} has too few time points. Leave the subject out."
        )
    profiles, means = profile_subjects(subjects, regions_of(subjects, "ConnectivityAlignment"), targets)
    if (few := profiles.has_time.sum(axis=1) < _LEAST).any():
        raise InputError(
            f"Subject {listing(subject_ids[few])} has fewer than {_LEAST} of the regions, which are "
            f"{listing(targets)}. Check the atlas against the mask, or leave the subject out."
        )
    if (lacking := ~profiles.has_time).any():
        warn(
            f"Region {listing(targets[lacking.any(axis=0)])} is absent or flat in subject "
            f"{listing(subject_ids[lacking.any(axis=1)])}, whose profiles go without it."
        )
    return replace(profiles, guarded=False), means


def _on_profiles(method: Any, profiles: Subjects, **options: Any) -> Any:
    """Call an aligner's method, and say in its messages what its rows are."""
    preface = "On the connectivity profiles, which have a region for each row or time point: "
    try:
        with held_warnings() as messages:
            aligner = method(profiles, **options)
    except InputError as error:
        raise type(error)(f"{preface}{error}") from None
    for message in messages:
        warn(preface + message)
    return aligner


def _for_series(part: xr.Dataset, subjects: Subjects, means: np.ndarray) -> xr.Dataset:
    """A part that was fitted on profiles, with the centring and the seen rows of the time series."""
    seen = seen_rows(subjects)
    part = part.drop_vars(seen, errors="ignore").assign(seen | {"mean": (("subject", "voxel"), means)})
    return part.assign({name: xr.zeros_like(part[name]) for name in OFFSETS if name in part})
