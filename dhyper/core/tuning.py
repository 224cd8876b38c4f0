"""Choosing the ridge and the number of components on held-out training rows. It needs only the summaries."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import isotonic_regression

from dhyper.core.arrays import Array, by_kind, cast, join_padded, like, namespace, single, to_host
from dhyper.core.group import Group
from dhyper.core.holdout import LEAST_HELD_ROWS, Split, information, reliability, splits
from dhyper.core.linalg import orthonormal, random_basis, refine_basis, to_power
from dhyper.core.method import DEFAULT_COMPONENTS, Choice, join_arrays
from dhyper.core.summary import MOST_RIDGE, Penalty, Spectrum, Summary, side_by_side
from dhyper.core.tasks import itself
from dhyper.core.template import later_template, row_weights
from dhyper.errors import InputError, check_positive

RIDGES = tuple(10.0**exponent for exponent in range(-3, 4))
UNTUNED_RIDGE = 1.0
MOST_COMPONENTS = 100
_RELIABLE = 0.1
_PROMISING = 0.06  # the mean reliability of the last quarter of the components, above which more are tried
_FIRST_COMPONENTS = 16  # that a small region tries, before it tries more
_SPARE_VECTORS, _FIRST_STEPS = 4, 2
_DECOMPOSED_SIZE = 128  # up to which a matrix is decomposed as fast as it is iterated on
_DEGREE = 3  # of the filter that takes a small region's template from one ridge to the next
_ITERATED_SHARE = 0.6  # the most voxels per row
_ITERATED_CELLS = 2**24  # the most data that one task iterates on

Variant = Callable[[Summary], Summary]  # what a method makes of a summary before it regularises it


def check_penalty(ridge: float | str, epsilon: float | None) -> None:
    check_positive("ridge", ridge, "auto")
    check_positive("epsilon", epsilon, None)
    if ridge != "auto" and float(ridge) > MOST_RIDGE:
        raise InputError(f"ridge must be at most {MOST_RIDGE:g}, not {ridge!r}.")


def candidates(ridge: float | str, epsilon: float | None) -> list[Penalty]:
    """The penalties to try, by rising ridge."""
    if epsilon is not None:
        return [Penalty(epsilon=float(epsilon))]
    return [Penalty(each) for each in (RIDGES if ridge == "auto" else [float(ridge)])]


def as_choice(penalties: Sequence[Penalty], best: np.ndarray) -> Choice:
    """Each region's `ridge` and `epsilon`, from the position of its penalty."""
    return dict(zip(Penalty._fields, np.array(penalties, float)[best].T, strict=True))


def chosen_penalty(choice: Choice) -> Penalty:
    return Penalty(choice["ridge"], choice["epsilon"])


def tune(
    group: Group,
    penalties: Sequence[Penalty],
    *,
    fixed: bool,
    rank: int | None = None,
    variants: Sequence[Variant | None] = (None,),
) -> Choice:
    """Each region's best penalty and `variant` on held-out rows, and its number of components unless that is `fixed`.

    It tries as many components as the group's ranks were counted to. `rank` is that of `shared_template`.
    """
    if fixed and len(penalties) == len(variants) == 1:
        choice = _untuned(group, penalties[0], group.rank)
    else:
        choice = _by_split(group, penalties, fixed, rank, variants)
    return {name: values for name, values in choice.items() if name != "variant" or len(variants) > 1}


def _by_split(
    group: Group,
    penalties: Sequence[Penalty],
    fixed: bool,
    rank: int | None,
    variants: Sequence[Variant | None],
) -> Choice:
    places, choices = [], []
    for regions, split in splits(group):
        part = group.select(regions=regions)
        places.append(regions)
        if split:
            choices.append(_tuned(part, split, penalties, fixed, rank, variants))
            continue
        penalty = penalties[0] if len(penalties) == 1 else Penalty(UNTUNED_RIDGE)
        k = part.rank if fixed else np.minimum(part.rank, DEFAULT_COMPONENTS)
        choices.append(_untuned(part, penalty, k))
        uses = "" if np.isnan(penalty.ridge) else f"ridge {penalty.ridge:g} and "
        start = f"There are not {LEAST_HELD_ROWS} rows to hold out, so nothing was tuned: the fit uses {uses}"
        part.warn(True, [f"{start}{n} components." for n in k].__getitem__)
    return join_arrays(places, choices, group.regions.size)


def _untuned(group: Group, penalty: Penalty, k: np.ndarray) -> Choice:
    first = np.zeros(group.regions.size, int)
    return as_choice([penalty], first) | {"n_components": k, "variant": first}


def _tuned(
    group: Group,
    split: Split,
    penalties: Sequence[Penalty],
    fixed: bool,
    rank: int | None,
    variants: Sequence[Variant | None],
) -> Choice:
    train, tried = group.select(split.subjects).split(split.train, split.held), []
    for variant in variants:
        spectra = train.map(_spectra, variant, _is_coarse(penalties), step="Holding rows out")
        tried.append(_try_penalties(spectra, penalties, fixed, rank))
    # (region, variant and penalty, component), and whether each is beyond chance
    tables, believed = (join_padded(each, axis=1) for each in zip(*tried, strict=True))
    best, found, reliable = _best(tables, believed)
    group.warn(
        ~believed.any(axis=1) | ((reliable == 0) & (not fixed)),
        f"No component is reliable on held-out rows (r above {_RELIABLE}, and beyond chance), so the shared "
        "space may be noise. Check that the subjects followed the same stimulus, and that row t is the same "
        "moment for each.",
    )
    k = group.rank if fixed else np.maximum(reliable, 1)
    variant_numbers, best = np.divmod(best, len(penalties))
    found = join_padded([found, np.zeros((0, k.max()))], fill=np.nan)[:, : k.max()]
    by_variant = tables.reshape(k.size, len(variants), len(penalties), -1)
    return as_choice(penalties, best) | {
        "n_components": k,
        "variant": variant_numbers,
        "reliability": np.where(np.arange(k.max()) < k[:, None], found, np.nan),
        "tuning": by_variant[np.arange(k.size), variant_numbers],
        "candidate_ridges": np.tile([penalty.ridge for penalty in penalties], (k.size, 1)),
    }


def _best(tables: np.ndarray, believed: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each region's best row of `tables`; that row, or zeros if none is believed; and its reliable components."""
    any_believed = believed.any(axis=1, keepdims=True)
    best = np.where(believed | ~any_believed, information(tables), -np.inf).argmax(axis=1)
    found = tables[np.arange(best.size), best] * any_believed
    falling = [isotonic_regression(own[np.isfinite(own)], increasing=False).x for own in found]
    return best, found, np.array([np.count_nonzero(own > _RELIABLE) for own in falling])


def _is_coarse(penalties: Sequence[Penalty]) -> bool:
    """From the grid's lowest ridge up, float32 is precise enough to rank the candidates, and twice as fast."""
    return all(penalty.ridge >= RIDGES[0] for penalty in penalties)


def _spectra(summary: Summary, variant: Variant | None, coarse: bool) -> Spectrum:
    """The decomposition that all penalties share."""
    return (variant(summary) if variant else summary).held_out_spectrum(coarse=coarse)


def _try_penalties(
    spectra: Group, penalties: Sequence[Penalty], fixed: bool, rank: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """(region, penalty, component) reliabilities, NaN where not tried; and (region, penalty) whether they count.

    A region whose templates can be found by iteration tries few components, and more only while the last
    are promising. The others try all at once.
    """
    most = spectra.rank
    limit = _most_by_iteration(spectra) * (rank is None and _is_coarse(penalties))
    k, left = most if fixed else np.minimum(most, _FIRST_COMPONENTS), np.arange(most.size)
    tables = np.full((most.size, len(penalties), most.max()), np.nan)
    believed = np.zeros(tables.shape[:2], bool)
    while left.size:
        iterated = k <= limit
        k = np.where(iterated, k, most)
        for alike in by_kind((k * iterated)[left]):
            regions = left[alike]
            some = spectra.select(regions=regions)
            found, believed[regions] = _held_out(some, penalties, k[regions], rank, iterated[regions[0]])
            tables[regions, :, : found.shape[-1]] = found
        found, last = _best(tables[left], believed[left])[1], np.arange(most.max()) >= 3 * k[left, None] // 4
        tail = found.mean(axis=1, where=last & np.isfinite(found))
        left = left[(tail > _PROMISING) & (k[left] < most[left])]
        k[left] = np.minimum(most, 5 * k // 2)[left]
    return tables[..., : k.max()], believed


def _most_by_iteration(spectra: Group) -> np.ndarray:
    """For how many components, in each region, iteration is much faster than a decomposition, and about as good.

    That takes fewer voxels than rows: otherwise all eigenvalues are alike under a small ridge.
    """
    n_times, n_columns = np.count_nonzero(spectra.counts), spectra.widths.sum(axis=0)
    size = np.minimum(n_times, n_columns)
    suits = (spectra.widths.max(axis=0) <= _ITERATED_SHARE * n_times) & (
        n_times * n_columns <= _ITERATED_CELLS
    )
    return np.where(suits & (size > _DECOMPOSED_SIZE), size // 4 - _SPARE_VECTORS, 0)


def _held_out(
    spectra: Group, penalties: Sequence[Penalty], k: np.ndarray, rank: int | None, iterated: bool
) -> tuple[np.ndarray, np.ndarray]:
    if iterated:
        results = [spectra.call(_iterated, spectra.each(itself), penalties, int(k[0]), spectra.counts)]
    else:
        templates = [later_template(spectra, penalty, k, rank) for penalty in penalties]
        results = [
            spectra.call(_scored, spectra.each(_map_held_out, *each))
            for each in zip(templates, penalties, strict=True)
        ]
    found = spectra.compute(results, "Choosing the ridge and size")
    tables, believed = (np.concatenate(each, axis=1) for each in zip(*found, strict=True))
    return np.where(np.arange(k.max()) < k[:, None, None], tables, np.nan), believed


def _map_held_out(spectrum: Spectrum, template: np.ndarray, penalty: Penalty) -> np.ndarray:
    target, offset = spectrum.centred(template)
    return _by_ridge(spectrum, spectrum.data.mT @ cast(target, spectrum.data), penalty, to_host(offset))


def _by_ridge(spectrum: Spectrum, products: Array, penalty: Penalty, offset: np.ndarray) -> np.ndarray:
    """The held-out rows under the ridge map, HX'(K + eps I)^-1 G, from the products U'G."""
    gains = to_power(spectrum.values + spectrum.beside(penalty.of(spectrum)[..., None]), -1)
    mapped = to_host(spectrum.held @ (cast(gains, products)[..., None] * products))
    return spectrum.with_held_rows((mapped + offset[..., None, :].astype(mapped.dtype)).astype(np.float32))


def _scored(mapped: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return reliability(np.concatenate(mapped)[:, :, None])


def _iterated(
    spectra: list[Spectrum], penalties: Sequence[Penalty], k: int, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Score all penalties in one task. A ridge only rescales U's columns, so each starts from the last one's answer."""
    xp, scale = namespace(spectra[0].data), row_weights(counts)[:, None]
    joined = xp.concat([side_by_side(each.data) for each in spectra], axis=-1) * like(scale, spectra[0].data)
    basis, mapped = like(random_basis(counts.size, k + _SPARE_VECTORS), joined), list[np.ndarray]()
    inner = joined.mT @ basis
    for penalty in reversed(penalties):
        shrinkages = [each.shrinkage(penalty.of(each)) for each in spectra]
        weights = xp.concat([side_by_side(each[..., None, :]) for each in shrinkages], axis=-1).mT
        weights = single(weights / xp.max(weights, axis=-2, keepdims=True))
        for _ in range(0 if mapped else _FIRST_STEPS):
            basis = orthonormal(joined @ (weights * inner))
            inner = joined.mT @ basis
        basis, inner = refine_basis(joined, weights, basis, inner, _DEGREE)
        template, own, start = to_host(basis[..., :k]) * scale.astype(np.float32), [], 0
        for each in spectra:  # its rows of `inner` are U'G
            n_subjects, n_regions, width = each.values.shape
            stretch = inner[:, start : start + n_subjects * width, :k]
            start += n_subjects * width
            products = xp.permute_dims(xp.reshape(stretch, (n_regions, n_subjects, width, k)), (1, 0, 2, 3))
            offset = (each.rows / each.rows.sum(axis=1, keepdims=True) @ template).swapaxes(0, 1)
            own.append(_by_ridge(each, products, penalty, offset))
        mapped.insert(0, np.concatenate(own))
    return reliability(np.stack(mapped, axis=2))
