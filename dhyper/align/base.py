"""What all aligners share: being a fitted model, storing it, and applying its maps."""

from numbers import Real
from typing import Any

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from dhyper.align.voxels import study_voxels, voxel_coords
from dhyper.core.apply import find_subjects, to_shared, to_voxels
from dhyper.core.registry import Registered
from dhyper.core.subjects import Subjects, as_subjects, with_subject_axis
from dhyper.errors import InputError
from dhyper.guard.marks import Marks, mark_rows
from dhyper.guard.mismatch import check_column_order
from dhyper.guard.outputs import noting_marks
from dhyper.store.location import StoreLike
from dhyper.store.model import Model, joined, read_model, write_model
from dhyper.store.new_store import NewStore


class Aligner(Registered, BaseEstimator):
    _model: Model

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        call = super().__repr__(N_CHAR_MAX)
        if not self.__sklearn_is_fitted__():
            return call
        facts = [f"{len(self.subjects_):,} subjects"]
        if n_components := self._fitted.state.sizes.get("component"):
            facts.append(f"{n_components:,} component{'s' * (n_components > 1)}")
        if isinstance(ridge := self._fitted.settings.get("facts", {}).get("ridge"), float):
            facts.append(f"ridge {ridge:g}")
        return f"<{call}: {', '.join(facts)}>"

    @property
    def _fitted(self) -> Model:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return self._model

    @property
    def subjects_(self) -> list[str]:
        """The ids of the subjects that the model can map."""
        return [str(subject) for part in self._fitted.parts for subject in part["subject"].values]

    @property
    def n_components_(self) -> int:
        return self._fitted.state.sizes["component"]

    @property
    def maps_(self) -> xr.DataArray:
        """(subject, voxel, component); zero for an absent voxel, and lazy if the model is in a store."""
        maps = joined(self._fitted.parts, ["maps"])["maps"]
        return maps.assign_coords(
            voxel_coords(self._fitted, self.subjects_) | {"component": self._components}
        )

    @property
    def _components(self) -> np.ndarray:
        return np.arange(self.n_components_)

    @property
    def _voxels(self) -> xr.Dataset:
        """The fitted voxels, in a study's terms. This is what ingest's `like=` reads."""
        return study_voxels(self._fitted)

    def transform(
        self, X: Any, *, min_coverage: float = 0.9, check_scale: bool = True, check_people: bool = True
    ) -> xr.DataArray:
        """Map any rows of any known subjects into the shared space: a lazy (subject, time, component) array.

        Voxels are matched by id. A fitted voxel that is now absent counts as its mean; the `coverage`
        coordinate gives the share that is present, which must reach `min_coverage`. Absent rows are NaN.

        The coordinate `fitted` marks the rows that the fit has seen, which the metrics refuse, and `near_fitted`
        their neighbours in time, which the metrics leave out. To find them, a block of each subject is read now.
        That block also shows data on another scale than the fit's, and other people under the fitted ids.
        Both are refused, unless `check_scale` or `check_people` is False.
        """
        if not isinstance(min_coverage, Real) or not 0 <= float(min_coverage) <= 1:
            raise InputError(f"min_coverage must be a share from 0 to 1, not {min_coverage!r}.")
        subjects = self._subjects(X)
        values, coverage = self._to_shared(subjects, min_coverage)
        marks = self._marks(subjects, check_scale, check_people)
        return noting_marks(label_shared(subjects, values, coverage, marks))

    def fit_transform(self, X: Any, y: Any = None, **options: Any) -> xr.DataArray:
        """Fit on X and map it. `options` go to `fit`.

        The rows are marked as `fitted`, so the metrics refuse them: they serve to train on, and not to test.
        """
        return self.fit(X, y, **options).transform(X)

    def _marks(self, subjects: Subjects, check_scale: bool, check_people: bool) -> Marks:
        if subjects.numbered != self._fitted.settings["numbered"]:
            check_column_order(subjects, self._fitted.parts[0])
        return mark_rows(subjects, self._fitted.parts, check_scale=check_scale, check_people=check_people)

    def _subjects(self, X: Any, y: Any = None) -> Subjects:
        return as_subjects(X, y)

    def _restore(self, feature_map: Any) -> None:
        """After loading, take back the code that a store does not hold."""
        if feature_map is not None:
            raise InputError(f"A {type(self).__name__} takes no feature_map.")

    def _to_shared(self, subjects: Subjects, min_coverage: float) -> tuple[Any, np.ndarray]:
        return to_shared(subjects, find_subjects(self._fitted.parts, subjects.ids), min_coverage)

    def inverse_transform(self, shared: xr.DataArray) -> xr.DataArray:
        """What shared rows predict in the voxels of the subjects that they name: lazy (subject, time, voxel).

        Each voxel was regressed on the template. To see one person's rows in another's brain, give them the
        other's id: `shared.sel(subject=["a"]).assign_coords(subject=["b"])`.
        """
        components = self._components
        if not isinstance(shared, xr.DataArray) or "subject" not in shared.coords:
            raise InputError(
                "inverse_transform takes a DataArray that names its subjects, as transform gives. "
                "For the template, use template_.expand_dims(subject=model.subjects_)."
            )
        shared = with_subject_axis(shared)
        numbers = shared[shared.dims[-1]].values
        if not np.array_equal(np.sort(numbers), components):
            raise InputError(
                f"inverse_transform needs all {self.n_components_} components, and has {numbers.size}. "
                "To leave one out, set it to zero."
            )
        subjects = list(shared["subject"].values)
        ordered = shared if (numbers == components).all() else shared[..., np.argsort(numbers)]
        values = self._to_voxels(ordered.data, subjects)
        coords = {n: each.variable for n, each in shared.coords.items() if shared.dims[-1] not in each.dims}
        coords |= voxel_coords(self._fitted, subjects)
        return noting_marks(xr.DataArray(values, coords, ("subject", "time", "voxel"), "bold"))

    def _to_voxels(self, shared: Any, subjects: list[str]) -> Any:
        parts = self._fitted.parts
        return to_voxels(shared, find_subjects(parts, subjects), max(part.sizes["voxel"] for part in parts))

    def save(self, store: StoreLike, *, overwrite: bool = False) -> None:
        """Write the model to a Zarr store, from which `dhyper.load_model` reads it."""
        model = self._fitted
        with NewStore(store, "model", overwrite=overwrite, by_workers=False) as new_store:
            location = write_model(new_store, model)
        if location == model.source:
            self._model = read_model(location)._replace(live=model.live)


def label_shared(subjects: Subjects, values: Any, coverage: np.ndarray, marks: Marks) -> xr.DataArray:
    """A subjects' rows in the shared space."""
    dims = ("subject", "time", "component")
    coords = {
        name: each.variable for name, each in subjects.coords.coords.items() if set(each.dims) <= set(dims)
    }
    coords |= {
        "component": xr.Variable("component", np.arange(values.shape[-1])),
        "coverage": xr.Variable("subject", coverage),
    }
    return xr.DataArray(values, coords | marks.coordinates(), dims, name="shared")
