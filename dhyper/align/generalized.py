"""Generalized hyperalignment."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.align import feature_maps
from dhyper.align.regularized import RegularizedHyperalignment
from dhyper.align.summarised import Needs, Source
from dhyper.align.voxels import voxel_fields
from dhyper.core.apply import Fitted, check_voxels, find_subjects, to_shared
from dhyper.core.blocks import fetch
from dhyper.core.features import FEATURE_GRID, add_sample, feature_arrays, feature_subjects, n_sampled
from dhyper.core.maps import Output
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import batches, compute, share
from dhyper.errors import InputError, warn
from dhyper.store.location import StoreLike
from dhyper.store.schema import PADDING


class GeneralizedHyperalignment(RegularizedHyperalignment, method="generalized"):
    """Regularized hyperalignment of features f(x) of each row, instead of its voxels.

    Parameters
    ----------
    feature_map : callable, scikit-learn transformer, or {subject: either}, optional
        Takes a float64 (row, voxel) array and gives (row, feature), each row from that row alone. The voxels
        are the subject's own, in their fitted order; one that was absent in the fit is 0, and one that is
        absent only now is its mean. A transformer is cloned and fitted for each subject, on its training
        rows or a sample of 2^25 values; the entries of a mapping are used as they are. Code is never
        stored: give it to `load_model` again, which checks that it is the same. The default is the identity.
    n_components, ridge, epsilon, constraint, solver, rank
        As for RegularizedHyperalignment.

    Attributes
    ----------
    template_, subjects_, n_components_, ridge_, reliability_, tuning_, solver_, feature_maps_
    """

    def __init__(
        self,
        feature_map: Any = None,
        *,
        n_components: int | Literal["auto"] = "auto",
        ridge: float | Literal["auto"] = "auto",
        epsilon: float | None = None,
        constraint: Literal["template", "subject"] = "template",
        solver: Literal["auto", "exact", "incremental", "randomized"] = "auto",
        rank: int | None = None,
    ) -> None:
        super().__init__(
            n_components=n_components,
            ridge=ridge,
            epsilon=epsilon,
            constraint=constraint,
            solver=solver,
            rank=rank,
        )
        self.feature_map = feature_map

    @property
    def maps_(self) -> xr.DataArray:
        raise AttributeError(f"{type(self).__name__} has no maps_: its maps start from features, not voxels.")

    @property
    def feature_maps_(self) -> dict[str, Any]:
        """Each subject's function or fitted transformer."""
        return dict(self._fitted.live or {})

    def __sklearn_clone__(self) -> Self:
        twin = super().__sklearn_clone__()
        # A mapping's entries are used as they are, so they must stay fitted.
        if isinstance(self.feature_map, Mapping):
            twin.feature_map = self.feature_map
        return twin

    def fit(self, X: Any, y: Any = None, *, store: StoreLike | None = None, overwrite: bool = False) -> Self:
        super().fit(X, y, store=store, overwrite=overwrite)
        if store is not None:
            self._warn_unless_restorable()
        return self

    def save(self, store: StoreLike, *, overwrite: bool = False) -> None:
        super().save(store, overwrite=overwrite)
        self._warn_unless_restorable()

    def inverse_transform(self, shared: xr.DataArray) -> xr.DataArray:
        raise InputError(f"{type(self).__name__} has no inverse: features cannot be turned back into voxels.")

    def _check(self, subjects: Subjects) -> Needs:
        feature_maps.check_feature_map(self.feature_map)
        return super()._check(subjects)

    def _stored_parameters(self) -> dict[str, Any]:
        return super()._stored_parameters() | {"feature_map": None}

    def _restore(self, feature_map: Any) -> None:
        feature_maps.check_feature_map(feature_map)
        self.feature_map = feature_map
        self._model = self._fitted._replace(live=self._restored(self.subjects_))

    def _restored(self, subjects: list[str]) -> dict[str, Any]:
        live = {}
        for subject, own in zip(subjects, find_subjects(self._fitted.parts, subjects), strict=True):
            state, means, ids = (
                fetch(own.part.arrays[name].data[own.position])
                for name in ("map_state", "input_mean", "voxel_id")
            )
            state, marks = state[: own.value("map_bytes")].astype(np.uint8), own.value("map_fingerprint")
            live[subject] = feature_maps.restore(
                subject, self.feature_map, state, means[ids != PADDING], marks
            )
        return live

    def _is_restorable(self) -> bool:
        try:
            self._restored(self.subjects_[:1])
        except InputError:
            return False
        return True

    def _warn_unless_restorable(self) -> None:
        if not self._is_restorable():
            warn(
                "The feature map cannot be rebuilt from the numbers that the store holds. Keep this model's "
                "feature_maps_, since load_model will need them as its feature_map."
            )

    def _output(self, k: int) -> Output:
        return Output(k, axis="feature")

    def _source(self, subjects: Subjects) -> Source:
        prepared: list[feature_maps.Prepared] = []
        notes = []
        for indices in batches(range(len(subjects.ids)), 32):
            results = []
            for index in indices:
                subject = subjects.ids[index]
                own, unfitted = feature_maps.of_subject(self.feature_map, subject)
                most = n_sampled(subjects, index, fitting=unfitted)
                if unfitted and most < subjects.has_time[index].sum():
                    notes.append(
                        f"There are so many voxels that the transformer is fitted on an even sample of {most} rows "
                        "of each subject. To use them all, pass fitted transformers by subject."
                    )
                sample = add_sample(subjects, index, most)
                results.append(delayed(feature_maps.prepare)(subject, share(own), unfitted, sample))
            prepared += compute(results, "Preparing the feature maps")
        if notes:
            warn(notes[0])
        functions, means, widths, fingerprints, states = zip(*prepared, strict=True)
        sizes = np.array([state.size for state in states])
        arrays = {
            "input_mean": (("subject", "voxel"), np.array(means)),
            "n_features": ("subject", np.array(widths)),
            "map_fingerprint": (("subject", "mark"), np.array(fingerprints)),
            "map_bytes": ("subject", sizes),
            # As int16, since a stored type needs a value that data never have.
            "map_state": (
                ("subject", "byte"),
                np.array([np.pad(s, (0, sizes.max() - s.size)) for s in states], "int16"),
            ),
        }
        live = dict(zip(subjects.ids, functions, strict=True))
        part = xr.Dataset(voxel_fields(subjects, lazy=True) | arrays)
        features = _features(subjects, _inputs([part], subjects.ids), live, surveyed=True)
        has_feature = (("subject", "feature"), features.coords["has_voxel"].values)
        return Source(features, arrays | {"has_feature": has_feature}, live)

    def _to_shared(self, subjects: Subjects, min_coverage: float) -> tuple[Any, np.ndarray]:
        model = self._fitted
        inputs = _inputs(model.parts, subjects.ids)
        coverage = check_voxels(subjects, inputs, min_coverage)[0]
        features = _features(subjects, inputs, self.feature_maps_, surveyed=False)
        fitted = find_subjects([_over_features(part) for part in model.parts], subjects.ids)
        return to_shared(features, fitted, 0)[0], coverage


def _inputs(parts: list[xr.Dataset], subjects: list[str]) -> list[Fitted]:
    return find_subjects([part.assign(mean=part["input_mean"]) for part in parts], subjects)


def _features(subjects: Subjects, inputs: list[Fitted], live: dict[str, Any], *, surveyed: bool) -> Subjects:
    functions = {subject: feature_maps.as_function(live[subject]) for subject in subjects.ids}
    arrays = feature_arrays(subjects, inputs, functions, [int(own.value("n_features")) for own in inputs])
    return feature_subjects(subjects, arrays, surveyed=surveyed)


def _over_features(part: xr.Dataset) -> xr.Dataset:
    """The part as that of a linear model, whose voxels are the features."""
    linear = part[["maps", "mean", "offset", "has_feature"]].rename(feature="voxel", has_feature="has_voxel")
    ids = np.broadcast_to(np.arange(linear.sizes["voxel"], dtype="int32"), linear["has_voxel"].shape)
    grids = np.full(linear.sizes["subject"], FEATURE_GRID, object)
    return linear.assign(voxel_id=(("subject", "voxel"), ids), geometry=("subject", grids))
