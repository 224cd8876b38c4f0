"""Options that are given once for all, or by subject and run."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dhyper.errors import InputError, listing

LONGEST_T_R = 50.0  # seconds; anything longer was meant as milliseconds
_SHORTEST_T_R = 0.01
_USUAL_T_R = (0.1, 20.0)  # from the fastest whole-brain sequences to sparse sampling


def is_several(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def by_text(what: str, values: Mapping[Any, Any], known: Sequence[str], kind: str) -> dict[str, Any]:
    """Key a mapping by text, and refuse a key that is not `known`."""
    keyed = {str(key): value for key, value in values.items()}
    if len(keyed) < len(values):
        raise InputError(f"{what} names a {kind} twice. Names are compared as text.")
    if unknown := sorted(keyed.keys() - set(known)):
        raise InputError(f"{what} names the unknown {kind} {listing(unknown)}. There are {listing(known)}.")
    return keyed


def per_subject(what: str, value: Any, subjects: Sequence[str]) -> list[Any]:
    """An option that is one value for all, or {subject: value} for every subject."""
    if not isinstance(value, Mapping):
        return [value] * len(subjects)
    keyed = by_text(what, value, subjects, "subject")
    if lacking := [subject for subject in subjects if subject not in keyed]:
        raise InputError(f"{what} lacks subject {listing(lacking)}. Name every subject.")
    return [keyed[subject] for subject in subjects]


def per_run(what: str, values: Any, names: Sequence[str]) -> list[Any]:
    """A list with an entry per run, from such a list or from {run name: value}."""
    if isinstance(values, Mapping):
        keyed = by_text(what, values, names, "run")
        return [keyed.get(name) for name in names]
    if len(values) != len(names):
        raise InputError(
            f"{what} has {len(values)} entries for {len(names)} runs. Give one per run, and None for a gap."
        )
    return list(values)


def check_t_r(value: Any, where: str = "t_r") -> float:
    """A repetition time in seconds."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise InputError(f"{where} must be a number of seconds above 0, not {value!r}.")
    if float(value) >= LONGEST_T_R:
        raise InputError(f"{where} is {value} seconds, which looks like milliseconds. Give t_r in seconds.")
    if float(value) < _SHORTEST_T_R:
        raise InputError(f"{where} is {value} seconds, which is implausible for fMRI. Give t_r in seconds.")
    return float(value)


def check_stated_t_r(value: Any, where: str) -> float:
    """A repetition time that a file states. Files often have the unit wrong, so an unusual one is asked for."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0:
        raise InputError(f"{where} is {value!r}, and no number of seconds above 0. Correct it, or give t_r.")
    if not _USUAL_T_R[0] <= check_t_r(value, where) <= _USUAL_T_R[1]:
        raise InputError(f"{where} is {value} seconds, which is implausible for fMRI. Give t_r in seconds.")
    return float(value)


def run_t_r(t_r: Any, names: Sequence[str]) -> list[float]:
    """The `t_r` option for each run: one number, a list, or {run name: number}. NaN where it is not given."""
    values = per_run("t_r", t_r, names) if is_several(t_r) else [t_r] * len(names)
    return [np.nan if value is None else check_t_r(value) for value in values]


def as_text(value: Any) -> str:
    """A value as text, so that 1 and 1.0 are the same. What is missing is empty."""
    if pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)
