"""One subject's network: a multilayer perceptron as plain arrays, and how it learns to meet a template.

Only training needs torch. The network reads the subject's principal components. Both its start and its steps
turn with those axes, so their arbitrary signs, and their arbitrary order among equal variances, change nothing.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import Array, lengthen, spread, to_host
from dhyper.core.linalg import power
from dhyper.core.summary import Penalty, Spectrum
from dhyper.deep.backend import require_torch, training_on
from dhyper.errors import InputError, check_choice, check_count, check_positive

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: x.clip(0),
    "sigmoid": lambda x: 0.5 + 0.5 * _tanh(0.5 * x),
    "tanh": lambda x: _tanh(x),
}
STEPS_PER_ROUND = 25
_INPUT_NORM = 4.0  # of a typical row, which is about that of a hidden layer's
_MOMENTUM, _MEMORY = 0.9, 0.99
_OUTPUT_RIDGE = 0.01  # lambda per row; the network's target has unit variance
_DIVERGED = 100  # a mean squared error that no sound step reaches, when predicting zero gives 1


def _tanh(x: Array) -> Array:
    return np.tanh(x) if isinstance(x, np.ndarray) else x.tanh()


class Training(NamedTuple):
    """The parameters that the deep estimators have in common."""

    hidden_layers: Sequence[int]
    activation: str
    n_inputs: int | None
    learning_rate: float
    batch_size: int
    random_state: int
    device: str

    @classmethod
    def of(cls, estimator: object) -> "Training":
        """An estimator's, checked."""
        given = cls(*(getattr(estimator, name) for name in cls._fields))
        layers = given.hidden_layers
        if not (
            isinstance(layers, list | tuple)
            and layers
            and all(isinstance(n, Integral) and int(n) > 0 for n in layers)
        ):
            raise InputError(f"hidden_layers must be each layer's width, as in (64, 32), not {layers!r}.")
        check_choice("activation", given.activation, *ACTIVATIONS)
        check_count("n_inputs", given.n_inputs, None)
        check_positive("learning_rate", given.learning_rate)
        check_count("batch_size", given.batch_size)
        check_count("random_state", given.random_state, least=0)
        check_choice("device", given.device, "auto", "cpu", "gpu")
        require_torch()
        return given._replace(hidden_layers=[int(n) for n in layers])


class Network(NamedTuple):
    layers: list[np.ndarray]  # (inputs + 1, outputs) each: the weights, then a row of biases
    momenta: list[np.ndarray]
    powers: np.ndarray  # each layer's running mean of squared gradients
    rounds: int  # how many it has been trained for


def input_scale(values: np.ndarray, n_rows: int) -> float:
    """What principal components with these sums of squares are multiplied by, on their way in."""
    return _INPUT_NORM * float(n_rows / values.sum()) ** 0.5


def start(basis: np.ndarray, n_outputs: int, training: Training) -> Network:
    """A network whose output is zero. `basis` holds the inputs' left singular vectors."""
    random = np.random.default_rng(training.random_state)
    widths = training.hidden_layers
    first = basis.T @ random.standard_normal((len(basis), widths[0])) / _INPUT_NORM
    weights = [first, *(random.standard_normal(shape) / shape[0] ** 0.5 for shape in pairwise(widths))]
    layers = [np.vstack([each, random.uniform(-1, 1, each.shape[1])]) for each in weights]
    layers = [each.astype(np.float32) for each in (*layers, np.zeros((widths[-1] + 1, n_outputs)))]
    return Network(layers, [np.zeros_like(each) for each in layers], np.zeros(len(layers)), 0)


def forward(layers: Sequence[Array], x: Array, activation: str) -> Array:
    """The output for rows `x`. All are NumPy arrays, or all tensors."""
    for layer in layers[:-1]:
        x = ACTIVATIONS[activation](_through(layer, x))
    return _through(layers[-1], x)


def _through(layer: Array, x: Array) -> Array:
    return x @ layer[..., :-1, :] + layer[..., -1:, :]


Tensor = Callable[[np.ndarray], Array]  # puts an array on the training device
Loss = Callable[[Array, Array], Array]  # from the network's output on some rows, and those rows' numbers


def train_round(
    network: Network, inputs: np.ndarray, make_loss: Callable[[Tensor], Loss], training: Training
) -> Network:
    """The network after a round of steps on mini-batches: Adam's, with one step size for a whole layer."""
    torch = require_torch()
    with training_on(training.device) as device:

        def tensor(values: np.ndarray) -> Array:
            return torch.tensor(
                values.astype(np.float32 if values.dtype.kind == "f" else np.int64), device=device
            )

        x, loss, powers = tensor(inputs), make_loss(tensor), tensor(network.powers)
        layers = [tensor(each).requires_grad_() for each in network.layers]
        momenta = [tensor(each) for each in network.momenta]
        batches = _batches(len(inputs), training, network.rounds)
        for step, rows in enumerate(map(tensor, batches), network.rounds * STEPS_PER_ROUND + 1):
            gradients = torch.autograd.grad(loss(forward(layers, x[rows], training.activation), rows), layers)
            with torch.no_grad():
                powers.lerp_(torch.stack([g.square().sum() / g.shape[1] for g in gradients]), 1 - _MEMORY)
                rate = training.learning_rate * (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
                sizes = rate / (powers.sqrt() + 1e-12)
                for layer, momentum, gradient, size in zip(layers, momenta, gradients, sizes, strict=True):
                    layer.addcmul_(momentum.lerp_(gradient, 1 - _MOMENTUM), size, value=-1)
        layers, momenta = ([each.detach().cpu().numpy() for each in group] for group in (layers, momenta))
        return Network(layers, momenta, powers.cpu().numpy(), network.rounds + 1)


def _batches(n_rows: int, training: Training, number: int) -> Iterator[np.ndarray]:
    """They depend on the seed and the round alone, so not on which worker trains, or when."""
    random = np.random.default_rng([training.random_state, number + 1])
    for _ in range(STEPS_PER_ROUND):
        yield random.choice(n_rows, min(training.batch_size, n_rows), replace=False)


class Objective(NamedTuple):
    """What deep hyperalignment minimises in one region, and how."""

    training: Training
    penalty: Penalty
    residual: bool
    supervision: float


class Regression(NamedTuple):
    """The maps that are best for a target, with the network as it is."""

    output_map: np.ndarray  # C
    dual: np.ndarray  # the linear map is X' dual
    linear: np.ndarray  # what that map makes of the training rows
    fitted: np.ndarray  # what both maps do


class StoredNetwork(NamedTuple):
    """A network and its linear map, in the form that a model keeps."""

    forward: np.ndarray  # (time, first layer's width + component): the model's maps are X' forward
    network: np.ndarray  # the first layer's biases, then each further hidden layer, flat
    output_layer: np.ndarray  # (last hidden layer's width + 1, component), with C folded in


class Trainer:
    """Trains one subject's network in one region. It works on the host, and on the rows that the subject has.

    The features are F = [X, H] with H the network's centred output, or H alone in the plain form. With
    M = eps (XX' + eps I)^-1, or I in the plain form, ridge regression on F needs no new decomposition:
    H's map is C = (H'MH + lambda I)^-1 H'MG, and X's is the linear method's for G - HC.
    """

    def __init__(self, spectrum: Spectrum, subject: int, region: int, objective: Objective) -> None:
        self.objective, self.rows = objective, spectrum.rows[subject]
        self._classes = spectrum.classes[subject, self.rows]
        self._eps = objective.penalty.of(spectrum)[subject, region]
        self._lambda = _OUTPUT_RIDGE * self.rows.sum()
        values = to_host(spectrum.values[subject, region, ...])
        self._values = values[values > 0].astype(float)
        self._basis = to_host(spectrum.data[subject, region, ...])[np.ix_(self.rows, values > 0)].astype(
            float
        )
        n_inputs = objective.training.n_inputs
        self._top_basis, self._top_values = self._basis[:, :n_inputs], self._values[:n_inputs]
        self._scale = input_scale(self._top_values, len(self._basis))
        self.inputs = self._top_basis * (self._scale * self._top_values**0.5)

    def start(self, k: int) -> Network:
        return start(self._top_basis, k, self.objective.training)

    def output(self, network: Network) -> np.ndarray:
        return forward(network.layers, self.inputs, self.objective.training.activation)

    def regress(self, output: np.ndarray, target: np.ndarray) -> Regression:
        h = _centred(output)
        left, gram = self._whitening(h)
        output_map = np.linalg.solve(gram, left.T @ target)
        gains = self.objective.residual / (self._values + self._eps)
        dual = self._filtered(target - h @ output_map, gains)
        linear = self._filtered(dual, self._values)
        return Regression(output_map, dual, linear, linear + h @ output_map)

    def step(self, network: Network, template: np.ndarray) -> Network | None:
        """The network after a round with the template and the maps held fixed; None if it diverged."""
        target = _centred(template[self.rows])
        target /= np.mean(target**2) ** 0.5
        output = self.output(network)
        found = self.regress(output, target)
        # An output of zero has a map of zero, which would pass no gradient.
        output_map = found.output_map if network.rounds else np.eye(target.shape[1])
        base = found.linear - output.mean(axis=0) @ output_map
        make_loss = partial(alignment_loss, target, base, output_map)
        if self.objective.supervision and np.unique(self._classes[self._classes >= 0]).size > 1:
            make_loss = partial(self._supervised_loss, target, base, output_map, found.fitted)
        trained = train_round(network, self.inputs, make_loss, self.objective.training)
        with np.errstate(all="ignore"):
            error = np.mean((base + self.output(trained) @ output_map - target) ** 2)
        return trained if error < _DIVERGED else None

    def calibrate(self, template: np.ndarray, n_rounds: int) -> Network:
        """A new network after so many rounds against a fixed template, or after the last before it diverged."""
        network = self.start(template.shape[1])
        while network.rounds < n_rounds and (trained := self.step(network, template)):
            network = trained
        return network

    def whitened(self, network: Network) -> np.ndarray:
        """The (time, component) columns that the network adds to the subject's Z."""
        left, gram = self._whitening(_centred(self.output(network)))
        return spread(left @ power(gram, -0.5), self.rows, 0)

    def features(self, network: Network) -> np.ndarray:
        """A (time, column) factor of FF', with H so scaled that eps regularises all of it."""
        h = _centred(self.output(network)) * (self._eps / self._lambda) ** 0.5
        factor = np.hstack([self._basis * self._values**0.5, h]) if self.objective.residual else h
        return spread(factor, self.rows, 0)

    def stored(self, network: Network, template: np.ndarray, *, whiten: bool = False) -> StoredNetwork:
        """The network with the maps that are best for the template; `whiten` is for the subject constraint."""
        target, output = _centred(template[self.rows]), self.output(network)
        found = self.regress(output, target)
        turn = power(target.T @ found.fitted, -0.5) if whiten else np.eye(target.shape[1])
        first, *middle, last = (layer.astype(float) for layer in network.layers)
        last[-1] -= output.mean(axis=0)
        into = self._top_basis * (self._scale / self._top_values**0.5) @ first[:-1]
        return StoredNetwork(
            spread(np.hstack([into, found.dual @ turn]), self.rows, 0),
            np.concatenate([first[-1], *(layer.ravel() for layer in middle)]),
            last @ found.output_map @ turn,
        )

    def _filtered(self, m: np.ndarray, gains: np.ndarray) -> np.ndarray:
        """U diag(gains) U' m."""
        return self._basis @ (gains[:, None] * (self._basis.T @ m))

    def _whitening(self, h: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """MH, and H'MH + lambda I."""
        left = h - self._filtered(h, self.objective.residual * self._values / (self._values + self._eps))
        return left, h.T @ left + self._lambda * np.eye(h.shape[1])

    def _supervised_loss(
        self, target: np.ndarray, base: np.ndarray, output_map: np.ndarray, fitted: np.ndarray, tensor: Tensor
    ) -> Loss:
        """Adds AD-CORRE on the mapped rows that have labels. Its classifier is the template's nearest class mean."""
        from dhyper.deep.adcorre import AdCorreLoss

        present = np.unique(self._classes[self._classes >= 0])
        codes = np.where(self._classes >= 0, np.searchsorted(present, self._classes), -1)
        means = np.array([target[self._classes == number].mean(axis=0) for number in present])
        scores = 2 * fitted @ means.T - (means**2).sum(axis=1)
        classes, logits, shift, c = map(tensor, (codes, scores, base, output_map))
        aligning = alignment_loss(target, base, output_map, tensor)
        adcorre, weight = AdCorreLoss(present.size).to(c.device), self.objective.supervision

        def loss(output: Array, rows: Array) -> Array:
            known = classes[rows] >= 0
            if not known.any():
                return aligning(output, rows)
            mapped, which = (shift[rows] + output @ c)[known], rows[known]
            return aligning(output, rows) + weight * adcorre(mapped, logits[which], classes[which])

        return loss


def alignment_loss(target: np.ndarray, base: np.ndarray, output_map: np.ndarray, tensor: Tensor) -> Loss:
    """The mean of (base + output C - target)^2."""
    wanted, c = tensor(target - base), tensor(output_map)
    return lambda output, rows: (output @ c - wanted[rows]).square().mean()


def apply_stored(
    products: np.ndarray, flat: np.ndarray, output_layer: np.ndarray, widths: Sequence[int], activation: str
) -> np.ndarray:
    """Rows in the shared space, less the offset, from their products with the maps and a `StoredNetwork`.

    The arrays may have the same further axes in front, and their components may be padded with zeros.
    """
    activate, k = ACTIVATIONS[activation], output_layer.shape[-1]
    into, linear = np.split(products, [widths[0]], axis=-1)
    x, stop = activate(into + flat[..., None, : widths[0]]), widths[0]
    for n, m in pairwise(widths):
        begin, stop = stop, stop + (n + 1) * m
        x = activate(_through(flat[..., begin:stop].reshape(*flat.shape[:-1], n + 1, m), x))
    return lengthen(linear, k, -1)[..., :k] + _through(output_layer, x)


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(axis=0)
