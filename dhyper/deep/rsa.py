"""Deep representational similarity analysis."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import xarray as xr

from dhyper.core.blocks import fetch
from dhyper.deep.network import Training
from dhyper.deep.rsa_fold import Objective, deep_patterns
from dhyper.errors import InputError, check_count, check_positive, listing, warn
from dhyper.task.rsa import Estimate, Found, LinearRSA

_CURVE = ("subject", "fold", "round")


class DeepRSA(LinearRSA):
    """Similarity and distances between conditions, in the features of a network for each subject and fold.

    Minimises |f(X) - DB|^2 / n + alpha |B|_1 + 10 alpha |B|^2 + mu |f(X) - XW|^2 / n over n training rows, where
    W holds their top principal axes. Then f is frozen, and B is estimated again on the held-out rows.

    Parameters
    ----------
    n_components : int
        The columns of W and of f; fewer where the training rows have fewer directions.
    alpha : float
        XW and D are each scaled to a mean square of 1, so it means the same in any units.
    mu : float
        How firmly f is held to XW. Without that term the optimum is f = 0 and B = 0.
    n_rounds : int
        Each has 25 steps on f, and then solves for B. With 0, f is XW.
    hidden_layers, activation, learning_rate, batch_size, random_state, device
        As for DeepHyperalignment.
    n_folds, conditions, hrf_model, drift_model, high_pass, drift_order, rank
        As for LinearRSA.

    Attributes
    ----------
    similarity_, distances_, group_similarity_, group_distances_, loss_curve_, conditions_, subjects_
    """

    def __init__(
        self,
        *,
        n_components: int = 100,
        alpha: float = 0.001,
        mu: float = 1.0,
        n_rounds: int = 10,
        hidden_layers: Sequence[int] = (64,),
        activation: Literal["relu", "tanh", "sigmoid"] = "tanh",
        learning_rate: float = 0.05,
        batch_size: int = 128,
        random_state: int = 0,
        device: Literal["auto", "cpu", "gpu"] = "auto",
        n_folds: int | None = 4,
        conditions: Sequence[Any] | None = None,
        hrf_model: str | None = "glover",
        drift_model: str | None = "cosine",
        high_pass: float = 0.01,
        drift_order: int = 1,
        rank: int | None = None,
    ) -> None:
        super().__init__(
            n_folds=n_folds,
            conditions=conditions,
            hrf_model=hrf_model,
            drift_model=drift_model,
            high_pass=high_pass,
            drift_order=drift_order,
            rank=rank,
        )
        self.n_components = n_components
        self.alpha = alpha
        self.mu = mu
        self.n_rounds = n_rounds
        self.hidden_layers = hidden_layers
        self.activation = activation
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.random_state = random_state
        self.device = device

    @property
    def loss_curve_(self) -> xr.DataArray:
        """(subject, fold, round): the training objective per component. Round 0 is f = XW.

        It is NaN after training has diverged, and for a fold that the subject has too few runs for.
        """
        values = np.array(fetch(self._part["loss"].data))
        labels = [
            np.array(self.subjects_, object),
            np.arange(values.shape[1]) + 1,
            np.arange(values.shape[2]),
        ]
        return xr.DataArray(values, labels, _CURVE, "loss")

    def _method(self) -> tuple[Estimate, dict[str, Any]]:
        check_count("n_components", self.n_components)
        check_positive("alpha", self.alpha)
        check_positive("mu", self.mu)
        check_count("n_rounds", self.n_rounds, least=0)
        training = Training.of(SimpleNamespace(**self.get_params(), n_inputs=self.n_components))
        objective = Objective(float(self.alpha), float(self.mu), int(self.n_rounds), training)
        return partial(deep_patterns, objective), {"hidden_layers": training.hidden_layers}

    def _arrays(self, subjects: list[str], found: list[Found]) -> dict[str, Any]:
        by_subject = dict(zip(subjects, found, strict=True))
        if zero := [s for s, own in by_subject.items() if not np.nan_to_num(own.distances).any()]:
            raise InputError(
                f"alpha={self.alpha:g} shrinks the patterns of subject {listing(zero)} to 0. Lower it."
            )
        lengths = {subject: min(map(len, own.losses)) for subject, own in by_subject.items()}
        if stopped := [subject for subject, length in lengths.items() if length <= self.n_rounds]:
            warn(
                f"Training diverged for subject {listing(stopped)}, first in round {min(lengths.values())}, so it "
                "stopped, and the last good networks are kept. Lower learning_rate."
            )
        losses = np.full((len(found), max(len(own.losses) for own in found), self.n_rounds + 1), np.nan)
        for table, own in zip(losses, found, strict=True):
            for row, curve in zip(table, own.losses, strict=False):
                row[: len(curve)] = curve
        return super()._arrays(subjects, found) | {"loss": (_CURVE, losses)}
