"""One region's model: taking it from a fitted aligner, and making an aligner of it again."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from sklearn.base import clone

from dhyper.align.base import Aligner
from dhyper.core.blocks import fetch
from dhyper.core.packs import Arrays
from dhyper.core.registry import estimator_class
from dhyper.errors import InputError, StoreError, listing, warn
from dhyper.store.model import Model

# The same for every region, so the whole model holds them once.
COMMON = ("subject", "space_id", "geometry", "seen_scan_id", "seen_frame", "seen_row_id")
TABLE = ("region", "region_name")
OFFSETS = ("offset", "inverse_offset")


class Piece(NamedTuple):
    """What the subjects of one region share."""

    settings: dict[str, Any]
    state: Arrays

    def aligner(self, prototype: Any, parts: list[xr.Dataset], live: Mapping[str, Any]) -> Any:
        """The region's fitted aligner, for the subjects in these parts."""
        aligner = clone(prototype)
        if "n_components" in (parameters := self.settings["parameters"]):
            aligner.set_params(n_components=parameters["n_components"])
        aligner._model = Model(self.settings, xr.Dataset(self.state), parts, None, dict(live))
        if any(subject not in live for subject in aligner.subjects_):
            aligner._restore(getattr(prototype, "feature_map", None))
        return aligner


class RegionFit(NamedTuple):
    """One region's fit, in plain arrays."""

    piece: Piece
    n_components: int
    arrays: Arrays  # over its subjects
    seen: np.ndarray  # (subject, time)
    live: Mapping[str, Any]

    @classmethod
    def of(cls, aligner: Any) -> "RegionFit":
        model = aligner._fitted
        [part] = model.parts
        seen = (part.variables["seen_scan_id"].values != 0) | (part.variables["seen_row_id"].values != 0)
        piece = Piece(model.settings, _arrays_of(model.state, TABLE))
        arrays = _arrays_of(part, (*COMMON, "voxel_region"))
        return cls(piece, aligner.n_components_, arrays, seen, model.live or {})


def _arrays_of(dataset: xr.Dataset, but: Sequence[str]) -> Arrays:
    return {
        str(name): (tuple(map(str, variable.dims)), fetch(variable.data))
        for name, variable in dataset.variables.items()
        if name not in but
    }


def flatten(state: Arrays, numbers: list[np.ndarray]) -> dict[str, list[Any]]:
    """Describe arrays in JSON, as [dims, shape, type, their text or where in `numbers` they are appended]."""
    described, start = dict[str, Any](), sum(each.size for each in numbers)
    for name, (dims, values) in state.items():
        if values.dtype.kind in "OUT":
            described[name] = [dims, values.shape, "object", values.ravel().tolist()]
        else:
            described[name] = [dims, values.shape, values.dtype.name, start]
            numbers.append(values.astype(float).ravel())
            start += values.size
    return described


def piece_of(model: Model, region: int) -> Piece:
    entry, numbers = model.settings["pieces"][str(region)], model.state["piece_state"].values
    state: Arrays = {}
    for name, (dims, shape, dtype, place) in entry["state"].items():
        flat = model.settings["texts"][place] if dtype == "object" else numbers[place:][: int(np.prod(shape))]
        state[name] = tuple(dims), np.asarray(flat, dtype).reshape(shape)
    return Piece(entry["settings"], state)


def is_linear(estimator: Any) -> bool:
    """Whether it maps a row as (row - mean) maps + offset."""
    return type(estimator)._to_shared is Aligner._to_shared


def described(estimator: Any) -> dict[str, Any]:
    """An unfitted aligner in JSON's terms."""
    return {"class": type(estimator).__name__, "parameters": estimator._stored_parameters()}


def revived(description: Mapping[str, Any], feature_map: Any) -> Any:
    """The reverse of `described`, with the code that a store does not hold."""
    name = description["class"]
    parameters = {key: tuple(x) if isinstance(x, list) else x for key, x in description["parameters"].items()}
    kind = estimator_class(name)
    if not issubclass(kind, Aligner):
        raise StoreError(f"The model holds a {name}, which this dhyper does not have. Upgrade dhyper.")
    if "estimator" in parameters:
        parameters["estimator"] = revived(description["parameters"]["estimator"], feature_map)
    elif "feature_map" in parameters:
        parameters["feature_map"] = feature_map
    elif feature_map is not None:
        raise InputError(f"A {name} takes no feature_map.")
    return kind(**parameters)


@contextmanager
def naming(region: int) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"In region {region}: {error}") from None


def warn_of_regions(messages: Mapping[int, Sequence[str]]) -> None:
    """One warning for all the messages that differ only in their numbers and names."""
    kinds: dict[str, dict[int, str]] = {}
    for region, own in messages.items():
        for message in own:
            kind = re.sub(r"(?<!\w)'[^']*'|and \d+ more|later|earlier|[\d.,+ -]", "", message)
            kinds.setdefault(kind, {}).setdefault(region, message)
    for found in kinds.values():
        (region, message), *others = found.items()
        more = f" The like holds for {len(others)} more of the {len(messages)} regions: "
        more += f"{listing(number for number, _ in others)}. warnings_ has them all."
        warn(f"In region {region}: {message}{more if others else ''}")
