"""What the estimators of this package share: a seed, and being stored."""

from typing import Any, Self

import numpy as np
import xarray as xr
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, check_random_state

from dhyper.errors import InputError, check_count
from dhyper.store.location import StoreLike
from dhyper.store.model import Model, write_model
from dhyper.store.new_store import NewStore


class Storable(BaseEstimator):
    """All that a fit learns is in `_model`, and `_unpack` makes the fitted attributes from it."""

    _model: Model
    random_state: Any

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def _seed(self) -> int:
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            return int(check_random_state(self.random_state).randint(2**31))
        check_count("random_state", self.random_state, None, least=0)
        return int(self.random_state)

    def _keep(self, state: xr.Dataset, seed: int, n_features: int, **settings: Any) -> Self:
        given = self.get_params(deep=False) | {"random_state": seed}
        parameters = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in given.items()
            if name != "estimator"
        }
        settings |= {"estimator": type(self).__name__, "parameters": parameters, "n_features": n_features}
        self._model = Model(settings, state, [xr.Dataset()])
        self.n_features_in_ = n_features
        self._unpack(state)
        return self

    def _unpack(self, state: xr.Dataset) -> None:
        raise NotImplementedError

    def _restore(self, feature_map: Any) -> None:
        if feature_map is not None:
            raise InputError(f"A {type(self).__name__} takes no feature_map.")
        self.n_features_in_ = self._model.settings["n_features"]
        self._unpack(self._model.state)

    def _stored(self) -> Model:
        return self._model

    def save(self, store: StoreLike, *, overwrite: bool = False) -> None:
        """Write the model to a Zarr store, from which `dhyper.load_model` reads it."""
        check_is_fitted(self)
        model = self._stored()
        with NewStore(store, "model", overwrite=overwrite) as new_store:
            write_model(new_store, model)


def check_clusters(n_clusters: Any, n_samples: int) -> int:
    check_count("n_clusters", n_clusters)
    if n_samples < max(n_clusters, 2):
        raise InputError(f"n_samples={n_samples} is too few to make n_clusters={n_clusters}.")
    return int(n_clusters)
