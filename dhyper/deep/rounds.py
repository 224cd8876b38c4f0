"""Training everyone's networks together. They stay on the workers: only factors and the template travel."""

from dataclasses import replace
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from dask import delayed

from dhyper.core import template as kernels
from dhyper.core.arrays import namespace, spread, to_host
from dhyper.core.group import Group, merge_width
from dhyper.core.reliability import beyond_chance, information, reliability
from dhyper.core.shelf import Shelf
from dhyper.core.summary import Fold, Spectrum
from dhyper.core.tasks import active_client, compute, persist, share, tree
from dhyper.core.tuning import Split, split_group
from dhyper.deep.member import Member, Recipe, map_held
from dhyper.deep.network import Network
from dhyper.errors import InputError, listing, warn

MOST_ROUNDS = 60
_PATIENCE = 6
_WORTHWHILE = 0.02  # the gain in held-out score below which more rounds count as no better


class Rounds:
    """A group's networks and template. Its shelf must hold spectra."""

    def __init__(self, group: Group, recipe: Recipe, k: int, rank: int | None, *, exact: bool) -> None:
        self._group, self._recipe, self._k = group, recipe, k
        self.losses: list[float] = []
        self._networks: list[Any] = [None] * len(group.subjects)
        counts = group.counts
        rank, self._most = (counts.size, counts.size) if exact else merge_width(k, rank)
        shared = share(counts)
        factors = [
            delayed(kernels.factor)(group.shelf.get(subject), recipe.penalty, rank, shared)
            for subject in group.subjects
        ]
        linear = tree(kernels.merge_factors, factors, self._most)
        first = delayed(kernels.template_from_factor)(linear, counts, k)
        self._linear, template = persist([linear, first], "Merging subjects")
        self.template: np.ndarray = _here(template)

    def advance(self, step: str) -> bool:
        """Train for a round, and solve for the template. If a network diverges, warn and change nothing."""
        group = self._group
        template, counts = share(self.template), share(group.counts)
        results = [
            delayed(_train)(
                group.shelf.get(s),
                share(network),
                template,
                counts,
                labels,
                self._recipe,
            )
            for s, network, labels in zip(group.subjects, self._networks, group.labels, strict=True)
        ]
        merged = tree(_merge, [delayed(_report)(each) for each in results], self._most)
        linear = [share(self._linear)] if self._recipe.residual else []
        solved = delayed(_solve)(merged, linear, counts, self._k)
        outcome, *networks = persist([solved, *(delayed(_network)(each) for each in results)], step)
        template, loss, sound = _here(outcome)
        if not all(sound):
            failed = [subject for subject, good in zip(group.subjects, sound, strict=True) if not good]
            report_divergence(failed, len(self.losses), residual=self._recipe.residual)
            return False
        self.template, self._networks = template, networks
        self.losses.append(loss)
        return True

    def features(self) -> Group:
        """The group with summaries of its features, for those of its voxels."""
        group = self._group

        def maker(subject: str, network: Any) -> Any:
            return lambda: delayed(_summary)(group.shelf.get(subject), share(network), self._recipe)

        makers = {s: maker(s, network) for s, network in zip(group.subjects, self._networks, strict=True)}
        return replace(
            group, shelf=group.shelves.fill(makers, 2 * group.shelf.item_bytes, "Whitening subjects")
        )

    def held_out_reliability(self, folds: Shelf, held: np.ndarray) -> np.ndarray:
        """Each component's; all zero unless they are beyond chance, so that no round is kept for luck."""
        template = share(self.template)
        mapped = [
            delayed(_map_held)(folds.get(subject), share(network), template, held, self._recipe)
            for subject, network in zip(self._group.subjects, self._networks, strict=True)
        ]
        [(found, z)] = compute([delayed(reliability)(mapped)], "Choosing the number of rounds")
        return found * beyond_chance(z)


def train(group: Group, recipe: Recipe, k: int, rank: int | None, n_rounds: int, *, exact: bool) -> Rounds:
    spectra = group.derive(methodcaller("spectrum"), step="Whitening subjects")
    rounds = Rounds(spectra, recipe, k, rank, exact=exact)
    for _ in range(n_rounds):
        if not rounds.advance("Training the networks"):
            break
    return rounds


class Trial(NamedTuple):
    n_rounds: int
    reliability: np.ndarray  # of each component, after that many
    scores: np.ndarray  # after each number of rounds; the first is the linear method's


def choose_rounds(
    group: Group, split: Split, recipe: Recipe, k: int, rank: int | None, *, exact: bool
) -> Trial:
    """Train without the held-out rows, until those have stopped gaining."""
    rest, folds = split_group(group, split, None, coarse=False)
    rounds = Rounds(rest, recipe, min(k, rest.rank), rank, exact=exact)
    # The plain form starts from the linear template, but cannot fall back on the linear maps.
    first = 0 if recipe.residual else 1
    found, best = [rounds.held_out_reliability(folds, split.held)], first
    while len(found) <= min(best + _PATIENCE, MOST_ROUNDS) and rounds.advance(
        "Choosing the number of rounds"
    ):
        found.append(rounds.held_out_reliability(folds, split.held))
        if information(found[-1]) > (1 + _WORTHWHILE) * information(found[best]):
            best = len(found) - 1
    return Trial(best, np.append(found[best], np.full(k, np.nan))[:k], information(np.array(found)))


def report_divergence(subjects: list[str], n_good: int, *, residual: bool) -> None:
    """Warn; or refuse, if there is no good state to keep."""
    what = f"Training diverged for subject {listing(subjects)} in round {n_good + 1}"
    if not (n_good or residual):
        raise InputError(f"{what}. Lower learning_rate.")
    kept = f"the networks of round {n_good} are" if n_good else "the linear solution is"
    warn(f"{what}, so it stopped, and {kept} kept. Lower learning_rate.")


def _here(value: Any) -> Any:
    return value.result() if active_client() else value


def _train(
    spectrum: Spectrum,
    network: Network | None,
    template: np.ndarray,
    counts: np.ndarray,
    labels: np.ndarray,
    recipe: Recipe,
) -> tuple[Network, Any, bool]:
    member = Member(spectrum, recipe)
    network = network or member.start(template.shape[1])
    trained = member.step(network, template, labels)
    network = trained or network
    return network, member.factor(network, np.maximum(counts, 1) ** -0.5), trained is not None


def _network(result: tuple[Network, Any, bool]) -> Network:
    return result[0]


def _report(result: tuple[Network, Any, bool]) -> tuple[Any, list[bool]]:
    return result[1], [result[2]]


def _merge(reports: list[tuple[Any, list[bool]]], most: int) -> tuple[Any, list[bool]]:
    sound = [good for _, own in reports for good in own]
    return kernels.merge_factors([factor for factor, _ in reports], most) if all(sound) else None, sound


def _solve(
    merged: tuple[Any, list[bool]], linear: list[Any], counts: np.ndarray, k: int
) -> tuple[np.ndarray | None, float, list[bool]]:
    """The template, and the share of it that the subjects' features leave unexplained, with the penalties."""
    factor, sound = merged
    if not all(sound):
        return None, np.nan, sound
    joined = namespace(factor).concat([*linear, factor], axis=1)
    template = kernels.template_from_factor(joined, counts, k)
    if template.shape[1] < k:
        raise InputError(
            f"The networks' outputs span {template.shape[1]} dimensions, and n_components is {k}. "
            "Widen hidden_layers, or use the residual form."
        )
    weighted = template * counts[:, None] ** 0.5
    return template, float(1 - np.sum((to_host(joined).T @ weighted) ** 2) / np.sum(weighted**2)), sound


def _summary(spectrum: Spectrum, network: Network, recipe: Recipe) -> Spectrum:
    return Member(spectrum, recipe).summary(network)


def _map_held(
    fold: Fold, network: Network | None, template: np.ndarray, held: np.ndarray, recipe: Recipe
) -> np.ndarray:
    member = Member(fold.train, recipe if network else recipe._replace(residual=True))
    weights = member.weights(network or member.start(template.shape[1]), template)
    return spread(map_held(fold, weights, recipe.training), fold.held[held], 0, np.nan)
