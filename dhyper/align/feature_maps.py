"""A user's feature map for one subject: fitting it, keeping its numbers, and knowing it again."""

import io
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from dhyper.core.features import RowFunction, apply_function
from dhyper.errors import InputError, listing, warn

_MARKS = 8
_PARAMETERS = ":/parameters"  # among the stored numbers, under a path that no estimator has
_REACHES = (0.1, 1, 30)  # in deviations


class Prepared(NamedTuple):
    function: Any  # a callable, or a fitted transformer
    means: np.ndarray  # of the voxels
    n_features: int
    fingerprint: np.ndarray  # its marks, and the spread that they were made with
    state: np.ndarray  # bytes


def check_feature_map(feature_map: Any) -> None:
    for each in feature_map.values() if isinstance(feature_map, Mapping) else [feature_map]:
        if isinstance(each, type) or not (each is None or callable(each) or hasattr(each, "transform")):
            raise InputError(f"feature_map must be a function or a scikit-learn transformer, not {each!r}.")


def of_subject(feature_map: Any, subject: str) -> tuple[Any, bool]:
    """The subject's function or transformer, and whether that is still to be fitted."""
    if not isinstance(feature_map, Mapping):
        return feature_map, hasattr(feature_map, "transform") and hasattr(feature_map, "fit")
    by_id = {str(key): each for key, each in feature_map.items()}
    if subject not in by_id:
        raise InputError(f"feature_map has no entry for subject {subject!r}.")
    return by_id[subject], False


def as_function(feature_map: Any) -> RowFunction:
    return np.asarray if feature_map is None else getattr(feature_map, "transform", feature_map)


def prepare(
    subject: str, feature_map: Any, unfitted: bool, sample: tuple[np.ndarray, np.ndarray, np.ndarray]
) -> Prepared:
    """Fit a transformer on the subject's rows, and refuse a map that is not row by row."""
    rows, means, inputs = sample
    fitted = clone(feature_map).fit(rows.copy()) if unfitted else feature_map
    function, some = as_function(fitted), rows[:: max(len(rows) // 16, 1)]
    together = apply_function(subject, function, some.copy())
    apart = apply_function(subject, function, some[:0:-2].copy(), together.shape[1])
    if np.abs(apart - together[:0:-2]).max() > 1e-4 * np.abs(together).max():
        raise InputError(
            "The feature map gives a row other features when its neighbours change, or is random. It must "
            "work on each row alone; let a transformer's fit learn whatever depends on all rows."
        )
    state = _numbers(fitted) if unfitted else np.zeros(1, np.uint8)
    spread = float(some.std(axis=0).mean())
    marks = np.append(_marks(function, means[inputs], spread), spread)
    return Prepared(fitted, means, together.shape[1], marks, state)


def _marks(function: RowFunction, means: np.ndarray, spread: float) -> np.ndarray:
    """(probe, mark): a few numbers that the function makes of fixed rows, which another function would not.

    The rows lie near the voxels' means, as far out as the data, far beyond, and between 0 and 1.
    """
    random, marks = np.random.RandomState(0), []  # a stream that NumPy keeps frozen
    noise = random.standard_normal((2, means.size))
    for probe in [
        *(means + scale * spread * noise for scale in _REACHES),
        random.uniform(0.1, 1, noise.shape),
    ]:
        try:
            with np.errstate(all="ignore"):
                result = function(probe)
            result = np.asarray(result.toarray() if hasattr(result, "toarray") else result, float)
            finite = np.nan_to_num(result, posinf=0, neginf=0).ravel()
            marks.append(np.random.RandomState(1).standard_normal((_MARKS, finite.size)) @ finite)
        except Exception:  # outside its domain, or unfitted: that is a mark too
            marks.append(np.zeros(_MARKS))
    return np.array(marks)


def restore(
    subject: str, feature_map: Any, state: np.ndarray, means: np.ndarray, fingerprint: np.ndarray
) -> Any:
    """The map that the subject was fitted with, from the user's code and the stored numbers."""
    restored, unfitted = of_subject(feature_map, subject)
    changed = []
    if unfitted and state.size > 1:
        restored = clone(restored)
        parts = _estimators(restored)
        with np.load(io.BytesIO(state.tobytes())) as numbers:
            for key, value in numbers.items():
                path, _, name = key.rpartition("/")
                if key == _PARAMETERS:
                    then, now = json.loads(value.item()), _parameters(restored)
                    changed = [
                        f"{each}={then[each]}" for each in then if now.get(each, then[each]) != then[each]
                    ]
                elif path in parts:
                    setattr(parts[path], name, value if value.ndim else value.item())
    expected, found = (
        fingerprint[:-1].reshape(-1, _MARKS),
        _marks(as_function(restored), means, fingerprint[-1]),
    )
    if (np.abs(found - expected).max(axis=1) > 1e-4 * np.abs(expected).max(axis=1)).any():
        raise InputError(
            f"This feature_map is not the one that subject {subject!r} was fitted with. Give the same one; or, "
            "for a transformer that learns more than numbers, the fitted model's feature_maps_."
        )
    if changed:  # no refusal, since scikit-learn changes its defaults
        warn(
            f"The feature_map was fitted with {listing(changed)}. Give it the same, before you add subjects."
        )
    return restored


def _parameters(transformer: Any) -> dict[str, str]:
    plain = np.generic | int | float | str | None
    return {name: str(value) for name, value in transformer.get_params().items() if isinstance(value, plain)}


def _estimators(transformer: Any) -> dict[str, Any]:
    nested = transformer.get_params(deep=True)
    return {"": transformer} | {path: each for path, each in nested.items() if hasattr(each, "get_params")}


def _numbers(transformer: Any) -> np.ndarray:
    """What a transformer has learned, as far as that is numbers and text, in NumPy's format."""
    numbers: dict[str, Any] = {
        f"{path}/{name}": value
        for path, each in _estimators(transformer).items()
        for name, value in vars(each).items()
        if name not in each.get_params(deep=False)
        and isinstance(value, np.ndarray | np.generic | int | float | str)
        and np.asarray(value).dtype.kind in "fiubU"
    }
    numbers[_PARAMETERS] = json.dumps(_parameters(transformer))
    file = io.BytesIO()
    np.savez(file, **numbers)
    return np.frombuffer(file.getvalue(), np.uint8)
