"""Deep hyperalignment."""

from collections.abc import Sequence
from typing import Literal

from dhyper.align.regularized import RegularizedHyperalignment
from dhyper.core.method import Needs
from dhyper.core.subjects import Subjects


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

    def check(self, subjects: Subjects) -> Needs:
        raise NotImplementedError("Deep hyperalignment does not run on the new core yet.")
