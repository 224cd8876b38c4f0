"""One fold of deep RSA for one subject. All of it follows from the subject's summary.

With Z = XW, the features are f = Z + h(Z) for a network h that starts at zero, so training starts from the
elastic net on principal components.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import spread, to_host
from dhyper.core.summary import Summary, beside
from dhyper.deep import network as nets
from dhyper.deep.network import Loss, Network, Tensor, Training
from dhyper.task.folded import Folded
from dhyper.task.similarity import RIDGE_FACTOR, Patterns, elastic_net

_DIVERGED = 1.05  # times the objective at the start; the noise of mini-batches stays below that


class Objective(NamedTuple):
    alpha: float
    mu: float
    n_rounds: int
    training: Training


class _Rows(NamedTuple):
    """The training rows or the held-out ones, in the objective's units."""

    components: np.ndarray
    inputs: np.ndarray
    design: np.ndarray

    def solve(
        self, objective: Objective, network: Network, start: np.ndarray | None = None
    ) -> tuple[np.ndarray, float]:
        """The best B for this network, and the objective there, per component."""
        n, k = self.components.shape
        output = nets.forward(network.layers, self.inputs, objective.training.activation)
        features = self.components + output
        if not np.isfinite(features).all():
            return np.zeros((self.design.shape[1], k)), np.inf
        betas = elastic_net(
            self.design.T @ self.design / n, self.design.T @ features / n, objective.alpha, start
        )
        errors = np.sum((features - self.design @ betas) ** 2) + objective.mu * np.sum(output**2)
        penalty = objective.alpha * (np.abs(betas).sum() + RIDGE_FACTOR * np.sum(betas**2))
        return betas, float(errors / n + penalty) / k


def deep_patterns(
    objective: Objective, summary: Summary, design: Folded, held: np.ndarray
) -> tuple[Patterns, list[float]]:
    """B on the training rows and on the held ones, in the data's units; and the objective after each round."""
    fold = summary.split(*(spread(side[None], design.rows, 1)[0] for side in (~held, held)))
    top = fold.train.spectrum().truncated(objective.training.n_inputs or held.size)
    basis, values = to_host(top.basis).astype(float), to_host(top.values)
    axes = basis / values**0.5  # W = X' axes
    components = basis * values**0.5, to_host(fold.mapped(beside(axes, summary)))
    unit, design_unit = (np.mean(each**2) ** 0.5 for each in (components[0], design.effects))
    into = nets.input_scale(values, len(basis))
    train, test = (
        _Rows(z / unit, z * into, design.effects[side] / design_unit)
        for z, side in zip(components, (~held, held), strict=True)
    )
    network, betas, losses = _train(objective, train, nets.start(basis, len(values), objective.training))
    back = spread(axes.T * (unit / design_unit), ~held, 1)
    return Patterns(betas @ back, test.solve(objective, network)[0] @ back), losses


def _train(objective: Objective, rows: _Rows, network: Network) -> tuple[Network, np.ndarray, list[float]]:
    """The last good network, its B, and the objective so far."""
    betas, first = rows.solve(objective, network)
    losses = [first]
    while network.rounds < objective.n_rounds:
        make_loss = partial(batch_loss, rows.design @ betas - rows.components, objective.mu)
        trained = nets.train_round(network, rows.inputs, make_loss, objective.training)
        with np.errstate(all="ignore"):
            found, loss = rows.solve(objective, trained, betas)
        if not loss < _DIVERGED * first:
            break
        network, betas = trained, found
        losses.append(loss)
    return network, betas, losses


def batch_loss(wanted: np.ndarray, mu: float, tensor: Tensor) -> Loss:
    """The terms of the objective that depend on the network, for `wanted` = DB - Z."""
    target = tensor(wanted)
    return lambda output, rows: ((output - target[rows]).square() + mu * output.square()).mean()
