"""What this package's estimators share: being a fitted model over a study's voxels, and storing it."""

from typing import Any

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from dhyper.core.subjects import Subjects
from dhyper.errors import InputError
from dhyper.store.location import StoreLike
from dhyper.store.model import Model, read_model, write_model
from dhyper.store.new_store import NewStore


class StoredEstimator(BaseEstimator):
    """All that a fit learns is in `_model`, which has one part."""

    _model: Model

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    @property
    def _fitted(self) -> Model:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call fit first.")
        return self._model

    @property
    def _part(self) -> xr.Dataset:
        return self._fitted.parts[0]

    @property
    def subjects_(self) -> list[str]:
        return list(map(str, self._part["subject"].values))

    def _settings(self, **stored_as: Any) -> dict[str, Any]:
        """A model's settings. `stored_as` has the JSON form of any parameter that needs one."""
        given = self.get_params(deep=False) | stored_as
        plain = {name: each.item() if isinstance(each, np.generic) else each for name, each in given.items()}
        return {"estimator": type(self).__name__, "parameters": plain, "one_layout": True}

    def _restore(self, feature_map: Any) -> None:
        if feature_map is not None:
            raise InputError(f"A {type(self).__name__} takes no feature_map.")

    def save(self, store: StoreLike, *, overwrite: bool = False) -> None:
        """Write the model to a Zarr store, from which `dhyper.load_model` reads it."""
        model = self._fitted
        with NewStore(store, "model", overwrite=overwrite, by_workers=False) as new_store:
            location = write_model(new_store, model)
        if location == model.source:
            self._model = read_model(location)


def region_table(subjects: Subjects) -> dict[str, xr.Variable]:
    """The names of the subjects' regions and surfaces, where it has them."""
    names = [name for name in ("region", "region_name", "structure") if name in subjects.coords]
    return {name: subjects.coords[name].variable.to_base_variable() for name in names}
