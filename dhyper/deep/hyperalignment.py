"""Deep hyperalignment."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import xarray as xr

from dhyper.align.regularized import RegularizedHyperalignment
from dhyper.align.summarised import Learned, Needs
from dhyper.core.apply import Head, find_subjects, to_shared
from dhyper.core.decompose import factor_bytes
from dhyper.core.group import Group, refine_whitened
from dhyper.core.maps import Output, Rule
from dhyper.core.memory import check_task_memory
from dhyper.core.subjects import Subjects
from dhyper.core.summary import Fold, Penalty
from dhyper.core.tuning import LEAST_HELD_ROWS, choose_split
from dhyper.deep import rounds
from dhyper.deep.backend import require_torch
from dhyper.deep.member import Recipe, calibrate, finish, map_held
from dhyper.deep.network import Training
from dhyper.errors import InputError, check_choice, check_count, check_positive, warn
from dhyper.store.model import Model


class DeepHyperalignment(RegularizedHyperalignment, method="deep"):
    """Regularized hyperalignment with a network for each subject, applied to each time point.

    A row x maps to x R + f(x) C. Rounds of gradient steps on the networks f alternate with solving for the
    template and the maps R and C. Fitting needs torch; applying a fitted model does not.

    Parameters
    ----------
    hidden_layers : sequence of int
    activation : "relu", "tanh" or "sigmoid"
    residual : bool
        False gives the source's plain form, f(x) C alone.
    n_rounds : int or "auto"
        Each has 25 steps. "auto" takes the number that is best on held-out training rows, up to 60. That
        may be 0, which is the linear method.
    n_inputs : int or None
        How many of a subject's principal components its network reads; None is all.
    supervision : float, optional
        The weight of an AD-CORRE term on the rows that have labels.
    learning_rate, batch_size, random_state
    device : "auto", "cpu" or "gpu"
        Where networks are trained. "auto" is the GPU of a worker that has one.
    n_components, ridge, epsilon, constraint, solver, rank
        As for RegularizedHyperalignment, which also chooses the first two.

    Attributes
    ----------
    template_, subjects_, n_components_, n_rounds_, loss_curve_, validation_curve_, ridge_, reliability_,
    tuning_, solver_
    """

    def __init__(
        self,
        *,
        hidden_layers: Sequence[int] = (64,),
        activation: Literal["relu", "tanh", "sigmoid"] = "tanh",
        residual: bool = True,
        n_rounds: int | Literal["auto"] = "auto",
        n_inputs: int | None = 50,
        supervision: float | None = None,
        learning_rate: float = 0.05,
        batch_size: int = 128,
        random_state: int = 0,
        device: Literal["auto", "cpu", "gpu"] = "auto",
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
        self.hidden_layers = hidden_layers
        self.activation = activation
        self.residual = residual
        self.n_rounds = n_rounds
        self.n_inputs = n_inputs
        self.supervision = supervision
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.random_state = random_state
        self.device = device

    @property
    def maps_(self) -> xr.DataArray:
        raise AttributeError("DeepHyperalignment has no maps_: it maps a row through a network.")

    @property
    def n_rounds_(self) -> int:
        return len(self.loss_curve_)

    @property
    def loss_curve_(self) -> xr.DataArray:
        """The training objective after each round, as a share of the template's sum of squares."""
        values = np.array(self._fitted.settings["facts"]["losses"], float)
        return xr.DataArray(values, {"round": np.arange(values.size) + 1}, name="loss")

    @property
    def validation_curve_(self) -> xr.DataArray | None:
        """The held-out score by which "auto" chose the rounds, as in `tuning_`. Round 0 is the linear method."""
        values = self._fitted.settings["facts"].get("validation")
        return values and xr.DataArray(values, {"round": np.arange(len(values))}, name="score")

    def add_subjects(self, X: Any, y: Any = None) -> Self:
        """Train new people's networks against the template, which does not change, nor does anyone's map."""
        require_torch()
        # Their networks must be like the others', whatever has been set since the fit.
        as_fitted = type(self)(**self._fitted.settings["parameters"] | {"device": self.device})
        as_fitted._model = self._model
        self._model = RegularizedHyperalignment.add_subjects(as_fitted, X, y)._model
        return self

    def _check(self, subjects: Subjects) -> Needs:
        training = Training.of(self)
        check_choice("residual", self.residual, True, False)
        check_count("n_rounds", self.n_rounds, "auto", least=0 if self.residual else 1)
        check_positive("supervision", self.supervision, None)
        if self.supervision and len(set(subjects.coords["label"].values[subjects.has_time]) - {""}) < 2:
            raise InputError("supervision needs labels of two or more classes. Pass them as y.")
        width = max(*training.hidden_layers, training.n_inputs or 0)
        check_task_memory(
            factor_bytes(subjects.has_time.shape[1], width),
            "Training a network",
            "Use narrower hidden_layers. ",
        )
        return super()._check(subjects)

    def _restore(self, feature_map: Any) -> None:
        super()._restore(feature_map)
        self.hidden_layers = tuple(self.hidden_layers)

    def _learn(self, group: Group) -> Learned:
        linear = super()._learn(group)
        k, facts, arrays = linear.n_components, dict(linear.facts), dict(linear.arrays)
        if self.supervision and k < 3:
            raise InputError(
                f"supervision correlates rows over the components, and needs 3 or more, not {k}."
            )
        recipe, exact = self._recipe(facts), facts["solver"] == "exact"
        if self.n_rounds != "auto":
            n_rounds = int(self.n_rounds)
        elif split := choose_split(group):
            n_rounds, reliability, scores = rounds.choose_rounds(
                group, split, recipe, k, self.rank, exact=exact
            )
            facts["validation"] = scores.tolist()
            if self.supervision and not n_rounds:
                warn(
                    "No round helped on held-out rows, so supervision has no effect. Give n_rounds to train."
                )
        else:
            raise InputError(
                f"There are not {LEAST_HELD_ROWS} rows to hold out, so the number of rounds cannot be chosen, and "
                "a network would memorise so few. Use RegularizedHyperalignment, or give n_rounds."
            )
        trained = rounds.train(group, recipe, k, self.rank, n_rounds, exact=exact) if n_rounds else None
        if not (trained and trained.losses):
            return linear._replace(facts=facts | {"losses": []})
        arrays.pop("reliability", None)  # the linear method's
        if self.n_rounds == "auto" and len(trained.losses) == n_rounds:
            arrays["reliability"] = ("component", reliability)
        template = trained.template
        if self.constraint == "subject":
            template = refine_whitened(trained.features(), template, recipe.penalty)
        return Learned(template, k, facts | {"losses": trained.losses}, arrays)

    def _recipe(self, facts: dict[str, Any]) -> Recipe:
        penalty = Penalty(facts["ridge"], facts["epsilon"])
        return Recipe(Training.of(self), penalty, self.residual, float(self.supervision or 0))

    def _output(self, k: int) -> Output:
        return Output(k, further=int(self.hidden_layers[0]))

    def _rule(self, learned: Learned, subject: str, labels: np.ndarray) -> Rule:
        facts = learned.facts
        return partial(
            calibrate,
            recipe=self._recipe(facts),
            labels=labels,
            n_rounds=len(facts["losses"]),
            whiten=facts["constraint"] == "subject",
        )

    def _predictor(
        self, learned: Learned, subject: str, labels: np.ndarray
    ) -> Callable[[Fold, Any], np.ndarray]:
        return partial(_predict, self._rule(learned, subject, labels), Training.of(self))

    def _completed(self, model: Model) -> Model:
        done = model.parts[-1]["n_rounds"]
        for n in np.unique(done[done < len(model.settings["facts"]["losses"])]):
            subjects = done["subject"].values[done.values == n].tolist()
            rounds.report_divergence(subjects, int(n), residual=self.residual)
        return model

    def _to_shared(self, subjects: Subjects, min_coverage: float) -> tuple[Any, np.ndarray]:
        fitted = self._fitted.settings["parameters"]
        head = Head(partial(finish, fitted["hidden_layers"], fitted["activation"]), ("network",), "maps")
        return to_shared(subjects, find_subjects(self._fitted.parts, subjects.ids), min_coverage, head)


def _predict(rule: Rule, training: Training, fold: Fold, template: np.ndarray) -> np.ndarray:
    return map_held(fold, rule(fold.train, template), training)
