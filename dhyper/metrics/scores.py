"""One subject against the mean of the others. Arrays are (time, feature), with NaN in absent cells.

Everything is float64: a hit can hang on the last digits of a correlation when features have baselines.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dhyper.core.arrays import Array, double, like, namespace, take, to_host

_ROUND_OFF = 64 * float(np.finfo(np.float64).eps)
_TILE_CELLS = 2**19  # of a row-by-row product, so that the passes over it stay in cache


class Total(NamedTuple):
    """The sum over subjects of each cell, and how many have it."""

    values: Array
    count: Array


def total(arrays: list[Array]) -> Total:
    xp = namespace(arrays[0])
    values = xp.zeros_like(arrays[0], dtype=xp.float64)
    count = xp.zeros_like(arrays[0], dtype=xp.int32)
    for x in arrays:
        present = xp.isfinite(x)
        values += _zeroed(x, present)
        count += xp.astype(present, xp.int8)
    return Total(values, count)


def add_totals(totals: list[Total]) -> Total:
    first, second, *rest = totals
    values, count = first.values + second.values, first.count + second.count
    for other in rest:
        values += other.values
        count += other.count
    return Total(values, count)


def _zeroed(x: Array, keep: Array) -> Array:
    xp = namespace(x)
    return x if xp.all(keep) else xp.where(keep, x, like(0, x))


def _others(x: Array, everyone: Total) -> tuple[Array, Array, Array]:
    """The others' mean (0 where there is none), the cells that `x` has, and those that any other has."""
    xp = namespace(x)
    own = xp.isfinite(x)
    count = everyone.count - xp.astype(own, xp.int8)
    theirs = count > 0
    mean = everyone.values - _zeroed(x, own)
    mean /= xp.astype(xp.maximum(count, like(1, count)), xp.float32)
    return mean, own, theirs


def feature_correlations(x: Array, everyone: Total) -> np.ndarray:
    """Each feature's correlation over time with the others' mean; NaN where either is absent or constant."""
    xp = namespace(x)
    others, own, theirs = _others(x, everyone)
    both = own & theirs
    n = np.maximum(to_host(xp.count_nonzero(both, axis=0)), 1)

    def centred(values: Array) -> tuple[Array, np.ndarray, np.ndarray]:
        values = _zeroed(values, both)
        mean = xp.sum(values, axis=0, dtype=xp.float64) / like(n, others)
        values = _zeroed(values - mean, both)
        return values, np.abs(to_host(mean)), np.sqrt(to_host(xp.sum(values * values, axis=0)) / n)

    x, x_level, x_std = centred(x)
    others, level, std = centred(others)
    # Taking a subject out of the total leaves its round-off behind, and a mean's grows with its rows.
    tiny = _ROUND_OFF * np.sqrt(n)
    varies = (n > 2) & (x_std > tiny * x_level) & (std > tiny * (level + x_level + x_std))
    covariance = to_host(xp.sum(x * others, axis=0)) / n
    return np.clip(np.divide(covariance, x_std * std, out=np.full(n.shape, np.nan), where=varies), -1, 1)


def residuals(x: Array, basis: np.ndarray) -> Array:
    """`x` less its part along the orthonormal columns of `basis`. A NaN stays where it is, and spoils no other."""
    xp, x = namespace(x), double(x)
    finite, columns = xp.isfinite(x), like(basis, x)
    known = _zeroed(x, finite)
    left = known - columns @ (columns.T @ known)
    varies = xp.sum(left * left, axis=0) > _ROUND_OFF**2 * x.shape[0] * xp.sum(known * known, axis=0)
    return xp.where(finite, _zeroed(left, varies), x)


def predicted_correlations(
    x: np.ndarray, sources: Iterable[np.ndarray], patterns: np.ndarray | None, drift: np.ndarray
) -> np.ndarray:
    """(source, feature): each feature's correlation with `source @ patterns`, or with the source's own feature.

    The orthonormal columns of `drift`, which span the mean, are taken out of both sides. A constant feature is
    NaN. A constant prediction scores 0, so that no method gains by leaving a feature out.
    """
    x, found = residuals(x, drift), []
    norms = np.linalg.norm(x, axis=0)
    for source in (residuals(each, drift) for each in sources):
        if patterns is None:
            products, squares = (source * x).sum(axis=0), (source * source).sum(axis=0)
        else:
            products = (source.T @ x * patterns).sum(axis=0)
            squares = (source.T @ source @ patterns * patterns).sum(axis=0)
        scale = norms * np.sqrt(np.maximum(squares, 0))
        found.append(np.divide(products, scale, out=np.zeros_like(scale), where=scale > 0))
    return np.where(norms > 0, np.clip(found, -1, 1), np.nan)


class Windows(NamedTuple):
    """One subject's windows. Each mask has an entry for every row that a window could start at."""

    length: int
    scored: np.ndarray
    candidate: np.ndarray  # the others' mean has this window
    n_rivals: np.ndarray

    @classmethod
    def of(cls, length: int, follows: np.ndarray, own: np.ndarray, others: np.ndarray) -> "Windows":
        """`follows` marks each row that comes straight after the one before; the others, present rows."""
        unbroken = _sums(~follows, length) == ~follows[: len(follows) - length + 1]
        candidate = unbroken & (_sums(others, length) == length)
        n_rivals = candidate.sum() - _sums(np.pad(candidate, length - 1), 2 * length - 1)
        return cls(length, candidate & (_sums(own, length) == length) & (n_rivals > 0), candidate, n_rivals)

    @property
    def chance(self) -> float:
        return float(np.mean(1 / (1 + self.n_rivals[self.scored]))) if self.scored.any() else np.nan


def _sums(values: np.ndarray, length: int) -> np.ndarray:
    return sliding_window_view(values, length, axis=-1).sum(axis=-1)


class RowSums(NamedTuple):
    """Sums along the rows of a subject (first) and the others' mean (second), each less its own `shift`."""

    n_features: int
    shift: np.ndarray  # (2,)
    sums: np.ndarray  # (2, time)
    squares: np.ndarray


def pair_up(
    x: Array, everyone: Total, others_rows: np.ndarray, earlier: RowSums | None = None
) -> tuple[Array, Array, RowSums]:
    """The subject and the others' mean on the features that both have throughout, and their running sums.

    Each loses one number, the same in every block of features, which changes no window's correlation.
    """
    xp = namespace(x)
    others, own, theirs = _others(x, everyone)
    needed = like(others_rows[:, None], x, cast=False)
    usable = to_host(xp.any(own, axis=0) & xp.all(theirs | ~needed, axis=0))
    pair = [_zeroed(x, own), others]
    if not usable.all():
        pair = [take(each, np.flatnonzero(usable), 1) for each in pair]
    n = int(usable.sum())
    if earlier is None or not earlier.n_features:
        n_rows = int(xp.count_nonzero(xp.any(own, axis=1))), int(others_rows.sum())
        shift = np.array([float(xp.sum(each, dtype=xp.float64)) for each in pair])
        earlier = RowSums(0, shift / np.maximum(np.multiply(n_rows, n), 1), np.zeros(1), np.zeros(1))
    x, others = double(pair[0]) - float(earlier.shift[0]), pair[1]
    others -= float(earlier.shift[1])
    sums = np.array([to_host(xp.sum(each, axis=1)) for each in (x, others)])
    squares = np.array([to_host(xp.vecdot(each, each)) for each in (x, others)])
    running = RowSums(earlier.n_features + n, earlier.shift, earlier.sums + sums, earlier.squares + squares)
    return x, others, running


def count_hits(product: Callable[[slice], Array], rows: RowSums, windows: Windows, starts: range) -> int:
    """How many windows that begin in `starts` match their own moment better than every rival.

    `product(rows)` is those rows of the subject times every row of the others' mean, as `pair_up` gave them.
    """
    length = windows.length
    n = max(rows.n_features, 1) * length
    sums, squares = _sums(rows.sums, length), _sums(rows.squares, length)
    spread = np.maximum(squares - sums**2 / n, 0)
    # The relative error of each window: from the cancellation above, and from taking a subject out of a sum.
    level = np.sqrt(n) * np.abs(rows.shift).sum() + np.sqrt(squares[0])
    with np.errstate(divide="ignore", invalid="ignore"):
        error = _ROUND_OFF * squares / spread
        error[1] += _ROUND_OFF * level / np.sqrt(spread[1])
    varies = error < 0.01
    scale = np.divide(1, np.sqrt(spread), out=np.zeros_like(spread), where=varies)
    eligible = windows.scored & varies.all(axis=0)
    barred = np.where(windows.candidate, 0, -np.inf)

    hits, step = 0, max(_TILE_CELLS // len(eligible), 8 * length)
    for start in starts[::step]:
        tile = slice(start, min(start + step, starts.stop))
        if not eligible[tile].any():
            continue
        match = _diagonal_sums(product(slice(tile.start, tile.stop + length - 1)), length)
        match -= like(sums[0, tile, None] / n, match) * like(sums[1], match)
        match *= like(scale[1], match)
        match += like(barred, match)
        right, best = (each[eligible[tile]] for each in _right_and_best_rival(match, start, length))
        chosen = start + np.flatnonzero(eligible[tile])
        # Equal windows can differ in the last bits of a matrix product; a lead that small is a tie.
        hits += int(np.sum((right - best) * scale[0, chosen] > error[:, chosen].sum(axis=0)))
    return hits


def _diagonal_sums(product: Array, length: int) -> Array:
    """A new array whose cell (i, j) sums product[i + l, j + l] over l < length, by doubling."""
    sums, done = product, 1
    for bit in f"{length:b}"[1:]:
        sums, done = sums[:-done, :-done] + sums[done:, done:], 2 * done
        if bit == "1":
            sums = sums[:-1, :-1]
            sums += product[done:, done:]
            done += 1
    return sums if length > 1 else namespace(product).asarray(product, copy=True)


def _right_and_best_rival(match: Array, start: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's value at its own window, and its greatest at a window that does not overlap that one."""
    xp = namespace(match)
    n_rows, n_columns = match.shape
    low, high = max(start - length + 1, 0), min(start + n_rows + length - 1, n_columns)
    near = to_host(match[:, low:high])
    lag = np.arange(low, high) - np.arange(start, start + n_rows)[:, None]
    best = np.where(np.abs(lag) < length, -np.inf, near).max(axis=1)
    for far in (slice(0, low), slice(high, n_columns)):
        if far.stop > far.start:
            best = np.maximum(best, to_host(xp.max(match[:, far], axis=1)))
    return near[lag == 0], best
