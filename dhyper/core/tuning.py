"""Scoring candidate settings on held-out training rows. Those are sub-blocks of the summaries: no data is read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from dask import delayed
from scipy.ndimage import maximum_filter1d

from dhyper.core import timing
from dhyper.core.arrays import single, spread, to_host
from dhyper.core.group import Group, add_template, is_small
from dhyper.core.lenses import Lens
from dhyper.core.reliability import reliability
from dhyper.core.shelf import Shelf
from dhyper.core.summary import Fold, Gram, Penalty, Summary, own_rows
from dhyper.core.tasks import compute

RIDGES = tuple(10.0**exponent for exponent in range(-3, 4))
MOST_COMPONENTS = 100
LEAST_HELD_ROWS = 20
_MOST_SUBJECTS = 32
_GAP_SUBJECTS = 8
_LONGEST_GAP = 100


class Split(NamedTuple):
    subjects: np.ndarray  # positions in the group
    train: np.ndarray  # masks over time
    held: np.ndarray


def sample(subjects: np.ndarray, most: int = _MOST_SUBJECTS) -> np.ndarray:
    """As many subjects as tuning needs, always the same ones."""
    return np.sort(np.random.default_rng(0).permutation(subjects)[:most])


class Gap(NamedTuple):
    """The rows to leave out on each side of held-out ones, so that fitted noise does not carry over to them."""

    width: int
    circular: bool  # whether the first row follows the last

    def around(self, held: np.ndarray) -> np.ndarray:
        """A mask whose last axis is time, with the gap added."""
        return maximum_filter1d(held, 2 * self.width + 1, mode="wrap" if self.circular else "constant")


def measure_gap(group: Group) -> Gap:
    """From the autocorrelation of a few subjects. It is at most a quarter of the rows."""
    longest = int(np.clip(np.count_nonzero(group.counts) // 4, 1, _LONGEST_GAP))
    some = group.subset(sample(np.arange(len(group.subjects)), _GAP_SUBJECTS))
    results = [delayed(_memory)(some.shelf.get(subject), longest) for subject in some.subjects]
    memories, circular = zip(*compute(results, "Measuring the autocorrelation"), strict=True)
    return Gap(timing.gap(np.array(memories)), bool(np.mean(circular) > 0.5))


def _memory(summary: Summary, longest: int) -> tuple[np.ndarray, bool]:
    return timing.memory(summary, longest), timing.is_circular(summary)


def choose_split(group: Group, least: int = LEAST_HELD_ROWS) -> Split | None:
    """Rows to hold out, and a seeded sample of the subjects that are not small and have enough on both sides."""
    used = group.counts > 0
    splits, gap = [], measure_gap(group)
    for held in _candidates(group.run, used):
        far = ~gap.around(held)
        enough = [(group.has_time & side).sum(axis=1) >= least for side in (held, far)]
        able = np.flatnonzero(enough[0] & enough[1] & ~is_small(group.ranks))
        chosen = sample(able)
        shared = group.has_time[chosen].sum(axis=0) > 1
        train, held = shared & far, shared & held
        sides = [(group.has_time[chosen] & side).sum(axis=1) for side in (train, held)]
        chosen = chosen[np.minimum(*sides) >= least]
        if chosen.size > 1:
            splits.append(Split(chosen, train, held))
    # The first that serves at least half of the subjects that any does.
    most = max((split.subjects.size for split in splits), default=0)
    return next((split for split in splits if 2 * split.subjects.size > most), None)


def _candidates(run: np.ndarray, used: np.ndarray) -> Iterator[np.ndarray]:
    """Whole runs from the end, if they make a fair share; then each fifth, from the last."""
    n, held = int(used.sum()), np.zeros_like(used)
    for number in reversed(dict.fromkeys(run[used].tolist())):
        held = held | (used & (run == number))
        if held.sum() >= max(n / 6, LEAST_HELD_ROWS):
            break
    if held.sum() <= 0.6 * n:
        yield held
    fifth = (n - np.cumsum(used)) // max(n // 5, 1)
    for number in range(5):
        yield used & (fifth == number)


def split_group(group: Group, split: Split, lens: Lens | None, *, coarse: bool) -> tuple[Group, Shelf]:
    """The group on its training rows, decomposed once for all candidates, and its Folds."""
    group = group.subset(split.subjects)
    folds = group.derive(_fold, split.train, split.held, lens, coarse, step="Holding rows out").shelf
    has_time = group.has_time & split.train
    ranks = np.minimum(group.ranks, has_time.sum(axis=1) - 1)
    return replace(
        group, shelf=replace(folds, view=attrgetter("train")), has_time=has_time, ranks=ranks
    ), folds


def _fold(summary: Summary, train: np.ndarray, held: np.ndarray, lens: Lens | None, coarse: bool) -> Fold:
    fold = summary.split(train, held)
    fold = lens.fold(fold) if lens else fold
    spectrum = fold.train.spectrum()
    if coarse and (isinstance(summary, Gram) or isinstance(fold.train, Gram)):
        spectrum = spectrum._replace(basis=single(spectrum.basis))
    return fold._replace(train=spectrum)


def held_out_reliability(
    group: Group,
    split: Split,
    penalties: Sequence[Penalty],
    k: int,
    rank: int | None,
    lens: Lens | None,
    *,
    exact: bool,
) -> np.ndarray:
    """The two rows of `reliability`, as (2, penalty, component). There may be fewer than k."""
    # From the grid's lowest ridge up, float32 is precise enough to rank the candidates, and twice as fast.
    coarse = all((penalty.ridge or 0) >= RIDGES[0] for penalty in penalties)
    train, folds = split_group(group, split, lens, coarse=coarse)
    k = min(k, train.rank)
    results = []
    for penalty in penalties:
        template = add_template(train, penalty, k, rank, exact=exact)
        mapped = [delayed(_map_held)(folds.get(s), template, penalty, split.held) for s in train.subjects]
        results.append(delayed(reliability)(mapped))
    found = compute(results, "Choosing the ridge and size")
    return np.stack([np.pad(each, [(0, 0), (0, k - each.shape[1])]) for each in found], axis=1)


def _map_held(fold: Fold, template: np.ndarray, penalty: Penalty, held: np.ndarray) -> np.ndarray:
    target, offset = own_rows(template, fold.train)
    mapped = to_host(fold.mapped(fold.train.solve(target, penalty.of(fold.train)))) + offset
    return spread(mapped.astype(np.float32), fold.held[held], 0, np.nan)
