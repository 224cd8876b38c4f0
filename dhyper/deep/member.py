"""One subject's side of deep hyperalignment. All of it follows from the subject's summary.

The features are F = [X, H] with H the network's centred output, or H alone in the plain form. With
M = eps (XX' + eps I)^-1, or I in the plain form, ridge regression on F needs no new decomposition:
H's map is C = (H'MH + lambda I)^-1 H'MG, and X's is the linear method's for G - HC.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from dhyper.core.arrays import spread, to_host
from dhyper.core.linalg import centred, power
from dhyper.core.summary import Fold, Penalty, Spectrum, Summary, beside
from dhyper.core.template import Weights, regression
from dhyper.deep import network as nets
from dhyper.deep.network import Loss, Network, Tensor, Training

OUTPUT_RIDGE = 0.01  # lambda per row; the network's target has unit variance
_DIVERGED = 100  # a mean squared error that no sound step reaches, when predicting zero gives 1


class Recipe(NamedTuple):
    training: Training
    penalty: Penalty
    residual: bool
    supervision: float


class Solution(NamedTuple):
    """The maps that are best for a target, with the network as it is."""

    output_map: np.ndarray  # C
    dual: np.ndarray  # the linear map is X' dual
    linear: np.ndarray  # what that map makes of the training rows
    fitted: np.ndarray  # what both do


class Member:
    def __init__(self, summary: Summary, recipe: Recipe) -> None:
        self.recipe, self._given = recipe, summary.spectrum()
        self.spectrum = self._given._replace(
            basis=to_host(self._given.basis).astype(float, copy=False), values=to_host(self._given.values)
        )
        self.rows, self.eps = summary.rows, recipe.penalty.of(summary)
        self.n_rows = int(self.rows.sum())
        self._top = self.spectrum.truncated(recipe.training.n_inputs or self.n_rows)
        self._scale = nets.input_scale(self._top.values, self.n_rows)
        self.inputs = self._top.basis * (self._scale * self._top.values**0.5)

    def start(self, k: int) -> Network:
        return nets.start(self._top.basis, k, self.recipe.training)

    def output(self, network: Network) -> np.ndarray:
        return nets.forward(network.layers, self.inputs, self.recipe.training.activation)

    def solve(self, output: np.ndarray, target: np.ndarray) -> Solution:
        h = centred(output)
        left, gram = self._whitening(h)
        output_map = np.linalg.solve(gram, left.T @ target)
        rest = target - h @ output_map
        dual = self.spectrum.solve(rest, self.eps) * self.recipe.residual
        linear = self.spectrum.times(dual)
        return Solution(output_map, dual, linear, linear + h @ output_map)

    def _whitening(self, h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """MH, and H'MH + lambda I."""
        values = self.spectrum.values
        left = h - self.spectrum.filtered(h, values / (values + self.eps)) if self.recipe.residual else h
        return left, h.T @ left + OUTPUT_RIDGE * self.n_rows * np.eye(h.shape[1])

    def factor(self, network: Network, shares: np.ndarray) -> Any:
        """The columns that the network adds to N^-1/2 Z."""
        left, gram = self._whitening(centred(self.output(network)))
        return beside(spread(left @ power(gram, -0.5), self.rows, 0) * shares[:, None], self._given)

    def features(self, network: Network) -> np.ndarray:
        """A factor of FF', with H so scaled that eps regularises all of it."""
        h = centred(self.output(network)) * (self.eps / (OUTPUT_RIDGE * self.n_rows)) ** 0.5
        return np.hstack([self.spectrum.basis * self.spectrum.values**0.5, h]) if self.recipe.residual else h

    def step(self, network: Network, template: np.ndarray, labels: np.ndarray) -> Network | None:
        """The network after a round with the template and the maps held fixed; None if it diverged."""
        target = centred(template[self.rows])
        target /= np.mean(target**2) ** 0.5
        output = self.output(network)
        found = self.solve(output, target)
        # An output of zero has a map of zero, which would pass no gradient.
        output_map = found.output_map if network.rounds else np.eye(target.shape[1])
        base = found.linear - output.mean(axis=0) @ output_map
        make_loss = partial(alignment_loss, target, base, output_map)
        if self.recipe.supervision and (labels[self.rows] != "").any():
            make_loss = partial(
                _supervised_loss,
                target,
                base,
                output_map,
                found.fitted,
                labels[self.rows],
                self.recipe.supervision,
            )
        trained = nets.train_round(network, self.inputs, make_loss, self.recipe.training)
        with np.errstate(all="ignore"):
            error = np.mean((base + self.output(trained) @ output_map - target) ** 2)
        return trained if error < _DIVERGED else None

    def weights(self, network: Network, template: np.ndarray, *, whiten: bool = False) -> Weights:
        """The linear map and the first layer as weights over rows, side by side, and the other layers flat."""
        target = centred(template[self.rows])
        output = self.output(network)
        found = self.solve(output, target)
        turn = power(target.T @ found.fitted, -0.5) if whiten else np.eye(target.shape[1])
        first, *middle, last = (layer.astype(float) for layer in network.layers)
        last[-1] -= output.mean(axis=0)
        rest = [first[-1], *middle, last @ found.output_map @ turn]
        into = self._top.basis * (self._scale / self._top.values**0.5) @ first[:-1]
        extras = {
            "network": (("weight",), np.concatenate([each.ravel() for each in rest])),
            "n_rounds": ((), network.rounds),
        }
        sides = (
            beside(each, self._given) for each in (np.hstack([found.dual @ turn, into]), regression(target))
        )
        return Weights(next(sides), next(sides), template[self.rows].mean(axis=0), extras)

    def summary(self, network: Network) -> Spectrum:
        """That of the features. Its energy is still the voxels', so that a penalty gives the same eps."""
        left, values, _ = np.linalg.svd(self.features(network), full_matrices=False)
        return self.spectrum._replace(basis=left, values=values**2)


def alignment_loss(target: np.ndarray, base: np.ndarray, output_map: np.ndarray, tensor: Tensor) -> Loss:
    """The mean of (base + output C - target)^2."""
    wanted, c = tensor(target - base), tensor(output_map)
    return lambda output, rows: (output @ c - wanted[rows]).square().mean()


def _supervised_loss(
    target: np.ndarray,
    base: np.ndarray,
    output_map: np.ndarray,
    fitted: np.ndarray,
    labels: np.ndarray,
    weight: float,
    tensor: Tensor,
) -> Loss:
    """Plus AD-CORRE on the mapped rows that have labels. Its classifier is the template's nearest class mean."""
    from dhyper.deep.adcorre import AdCorreLoss

    names, codes = np.unique(np.append(labels, ""), return_inverse=True)
    codes, n_classes = codes[:-1] - 1, len(names) - 1
    aligning = alignment_loss(target, base, output_map, tensor)
    if n_classes < 2:
        return aligning
    means = np.array([target[codes == code].mean(axis=0) for code in range(n_classes)])
    scores = 2 * fitted @ means.T - (means**2).sum(axis=1)
    classes, logits, shift, c = map(tensor, (codes, scores, base, output_map))
    adcorre = AdCorreLoss(n_classes).to(c.device)

    def loss(output: Any, rows: Any) -> Any:
        known = classes[rows] >= 0
        if not known.any():
            return aligning(output, rows)
        mapped, which = (shift[rows] + output @ c)[known], rows[known]
        return aligning(output, rows) + weight * adcorre(mapped, logits[which], classes[which])

    return loss


def calibrate(
    summary: Summary, template: np.ndarray, recipe: Recipe, labels: np.ndarray, n_rounds: int, whiten: bool
) -> Weights:
    """A subject's weights, from a network trained against a frozen template."""
    member = Member(summary, recipe)
    network = member.start(template.shape[1])
    while network.rounds < n_rounds and (trained := member.step(network, template, labels)):
        network = trained
    return member.weights(network, template, whiten=whiten)


def finish(widths: Sequence[int], activation: str, products: np.ndarray, flat: np.ndarray) -> np.ndarray:
    """Rows in the shared space, less the offset, from their products with the maps and the rest of `weights`."""
    linear, into = np.hsplit(products, [-widths[0]])
    shapes = [(n + 1, m) for n, m in pairwise([*widths, linear.shape[1]])]
    bias, *pieces = np.split(flat, np.cumsum([widths[0], *(n * m for n, m in shapes[:-1])]))
    layers = [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    return linear + nets.forward(layers, nets.ACTIVATIONS[activation](into + bias), activation)


def map_held(fold: Fold, weights: Weights, training: Training) -> np.ndarray:
    """What `transform` would make of a Fold's held-out rows."""
    products, flat = to_host(fold.mapped(weights.forward)), weights.extras["network"][1]
    return finish(training.hidden_layers, training.activation, products, flat) + weights.offset
