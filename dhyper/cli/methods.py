"""The methods of `dhyper align`, and their parameters as options."""

import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

import dhyper
from dhyper.cli.options import Count, NumberOrAuto, Positive, Several, given
from dhyper.cli.spatial import WRAPPERS, wrapped, wrapper_options


class Code(click.ParamType):
    """A function or a transformer, by where to import it from. A class is made with its defaults."""

    name = "module:name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())  # last, so that it hides no installed module
        try:
            found = pkgutil.resolve_name(value)
            return found() if isinstance(found, type) else found
        except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
            self.fail(f"{error}. Give module:name, such as numpy:tanh.", param, ctx)


class Widths(click.ParamType):
    name = "n,n,..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return tuple(Count().convert(word, param, ctx) for word in value.split(","))


# A new method is a line here, and a line in PARAMETERS for each parameter that no other method has.
METHODS = {
    "regularized": "RegularizedHyperalignment",
    "classical": "ClassicalHyperalignment",
    "kernel": "KernelHyperalignment",
    "generalized": "GeneralizedHyperalignment",
    "ldha": "LocalDiscriminantHyperalignment",
    "procrustes": "ProcrustesHyperalignment",
    "srm": "SharedResponseModel",
    "deep": "DeepHyperalignment",
    "searchlight": "SearchlightAlignment",
}

PARAMETERS = {
    "n_components": (NumberOrAuto(Count()), "Size of the shared space. [default: the method's]"),
    "ridge": (
        NumberOrAuto(Positive()),
        "Regularization, relative to each subject's variance. [default: auto]",
    ),
    "epsilon": (Positive(), "Absolute regularization, instead of --ridge."),
    "constraint": (click.Choice(["template", "subject"]), "What is kept orthonormal. [default: template]"),
    "solver": (click.Choice(["auto", "exact", "incremental", "randomized"]), "How to solve. [default: auto]"),
    "rank": (Count(), "Directions kept of each subject, by the classical method or the incremental solver."),
    "kernel": (click.Choice(["rbf", "linear", "polynomial", "sigmoid"]), "The kernel. [default: rbf]"),
    "gamma": (NumberOrAuto(Positive()), "The kernel's scale. [default: auto]"),
    "degree": (Count(), "Of the polynomial kernel. [default: 3]"),
    "coef0": (click.FLOAT, "Offset of the polynomial and sigmoid kernels. [default: 1]"),
    "feature_map": (Code(), "The generalized method's function or scikit-learn transformer."),
    "n_iter": (Count(), "The most iterations. [default: the method's]"),
    "probabilistic": (click.BOOL, "Whether SRM has a noise level per subject. [default: yes]"),
    "hidden_layers": (Widths(), "The deep method's layers. [default: 64]"),
    "activation": (click.Choice(["relu", "tanh", "sigmoid"]), "Of those layers. [default: tanh]"),
    "n_rounds": (NumberOrAuto(Count(0)), "Rounds of training the networks. [default: auto]"),
    "residual": (click.BOOL, "Whether the networks add to the linear method. [default: yes]"),
    "n_inputs": (Count(), "Principal components that a network reads. [default: 50]"),
    "supervision": (Positive(), "The weight of an AD-CORRE term on the labels. [default: none]"),
    "batch_size": (Count(), "Rows in a training step. [default: 128]"),
    "learning_rate": (Positive(), "Of the networks. [default: 0.05]"),
    "random_state": (Count(0), "The networks' seed. [default: 0]"),
    "radius": (Positive(), "Of the searchlights, in mm. [default: 9]"),
    "spacing": (Positive(), "The least distance between their centres, in mm. [default: the radius]"),
    "meshes": (Several(), "For searchlights on surfaces: the left and the right mesh file."),
}


def _flag(parameter: str) -> str:
    return "--" + parameter.replace("_", "-")


def parameter_options(command: Callable[..., None]) -> Callable[..., None]:
    for parameter, (kind, text) in reversed(PARAMETERS.items()):
        command = click.option(_flag(parameter), type=kind, help=text)(command)
    return wrapper_options(command)


def method_options(command: Callable[..., None]) -> Callable[..., None]:
    choice = click.Choice(list(METHODS))
    return click.option("--method", type=choice, default="regularized", show_default=True)(
        parameter_options(command)
    )


def make_estimator(method: str, options: dict[str, Any]) -> Any:
    return make_estimators([method], options)[method]


def make_estimators(methods: Sequence[str], options: dict[str, Any]) -> dict[str, Any]:
    """Each method with the options that it has. One that none of them has is refused."""
    if unknown := [method for method in methods if method not in METHODS]:
        raise click.UsageError(f"There is no method {unknown[0]!r}. There are {', '.join(METHODS)}.")
    estimators, options = {method: getattr(dhyper, METHODS[method])() for method in methods}, given(options)
    known = {method: estimator.get_params() for method, estimator in estimators.items()}
    taken = [name for name in PARAMETERS if any(name in each for each in known.values())]
    if lacking := [_flag(name) for name in options if name not in (*taken, *WRAPPERS)]:
        raise click.UsageError(
            f"The {' or '.join(estimators)} method has no {' or '.join(lacking)}. "
            f"It takes {', '.join(map(_flag, taken))}."
        )
    if {"ridge", "epsilon"} <= options.keys():
        raise click.UsageError("--epsilon stands in for --ridge. Give one of them.")
    for method, estimator in estimators.items():
        estimator.set_params(**{name: value for name, value in options.items() if name in known[method]})
    return wrapped(estimators, options)
