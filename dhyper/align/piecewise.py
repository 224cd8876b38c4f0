"""Piecewise alignment."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import xarray as xr
from dask.tokenize import tokenize
from dask.utils import format_bytes
from sklearn.base import clone

from dhyper._version import __version__
from dhyper.align.base import Aligner
from dhyper.align.pieces import COMMON, TABLE, described, piece_of, revived, warn_of_regions
from dhyper.align.region_fits import Job, fit_regions
from dhyper.align.region_maps import recentred, to_components, to_region_voxels
from dhyper.align.regularized import RegularizedHyperalignment
from dhyper.align.summarised import SummarisedAligner
from dhyper.align.voxels import check_atlas, voxel_fields, with_part
from dhyper.core.batching import regions_of
from dhyper.core.blocks import fetch
from dhyper.core.memory import client_budget
from dhyper.core.packs import KINDS, Book, Pack, unpack
from dhyper.core.shelf import Shelves
from dhyper.core.subjects import Subjects
from dhyper.errors import InputError, TooLargeError, held_warnings, listing, warn
from dhyper.guard.marks import CONTENT_ARRAYS, seen_rows
from dhyper.store.location import StoreLike
from dhyper.store.model import Model, read_model, write_model
from dhyper.store.new_store import NewStore, check_space, check_target


class PiecewiseAlignment(Aligner):
    """Align each region of an atlas on its own, and put the regions' components side by side.

    Region 0 is left out. A region gets as many of the estimator's components as it has directions. Where a
    subject has no voxel in a region, the others are fitted, and its components there are NaN.

    Parameters
    ----------
    estimator : aligner, optional
        Cloned for each region. By default `RegularizedHyperalignment()`, which then tunes each region.

    Attributes
    ----------
    estimators_, template_, subjects_, n_components_, ridge_, reliability_, warnings_
    """

    def __init__(self, estimator: Any = None) -> None:
        self.estimator = estimator

    @property
    def estimators_(self) -> Mapping[int, Any]:
        """Each region's fitted aligner, by id. It is made when asked for: changing it changes nothing here."""
        return _Estimators(self._fitted, self._prototype)

    @property
    def warnings_(self) -> dict[int, list[str]]:
        """What each region's fit warned of."""
        return {int(region): list(own) for region, own in self._fitted.settings["warnings"].items() if own}

    @property
    def template_(self) -> xr.DataArray:
        """The regions' templates, side by side."""
        return self._side_by_side("template_")

    @property
    def reliability_(self) -> xr.DataArray:
        """Each component's correlation between subjects on held-out rows; NaN where none was measured."""
        return self._side_by_side("reliability_")

    @property
    def ridge_(self) -> xr.DataArray:
        """Over region; NaN where the estimator has none."""
        ridges = np.array(self._of_regions("ridge_"), float)
        return xr.DataArray(ridges, {"region": list(self.estimators_)}, name="ridge")

    @property
    def maps_(self) -> xr.DataArray:
        raise AttributeError("PiecewiseAlignment has no maps_: each of its estimators_ has its own.")

    def fit(self, X: Any, y: Any = None, *, store: StoreLike | None = None, overwrite: bool = False) -> Self:
        """Fit every region of a study, or of its `bold`. `y` stands in for the study's `label`.

        With `store`, the maps are never all in memory, and a fit that was stopped resumes. `overwrite` lets
        it replace a finished model.
        """
        if store is not None:
            check_target(store, "model", overwrite=overwrite)
        prototype, subjects = clone(self._unfitted()), self._subjects(X, y)
        columns = regions_of(subjects, "PiecewiseAlignment")
        if len(subjects.ids) < 2:
            raise InputError(
                f"Alignment needs at least 2 subjects, and there is only {listing(subjects.ids)}."
            )
        parameters = json.loads(json.dumps(self._stored_parameters(), default=lambda value: value.tolist()))
        needed = model_bytes(prototype, subjects, columns)
        with ExitStack() as stack:
            new_store = None
            if store is not None:
                code = getattr(prototype, "feature_map", None)
                named = [
                    subjects.coords[n].data
                    for n in ("voxel_id", "label", "time", "run", "run_name", "run_row")
                ]
                key = tokenize(subjects.token(), named, columns, parameters, code, __version__)
                new_store = stack.enter_context(NewStore(store, "model", overwrite=overwrite, resume_key=key))
            check_size(needed, new_store)
            shelves = stack.enter_context(Shelves(new_store.scratch if new_store else None))
            packs, live = fit_regions(
                Job(prototype, None), subjects, columns, shelves, lasting=bool(new_store)
            )
            settings = {
                "estimator": type(self).__name__,
                "parameters": parameters,
                "numbered": subjects.numbered,
            }
            model = _shared(settings, packs, subjects)
            model, part = _with_subjects(model, packs, subjects, lazy=bool(new_store))
            model = model._replace(parts=[part])
            self._model = (read_model(write_model(new_store, model)) if new_store else model)._replace(
                live=live
            )
        self._prototype = prototype
        warn_of_regions(_warnings(packs))
        if store is not None:
            self._warn_unless_restorable()
        return self

    def save(self, store: StoreLike, *, overwrite: bool = False) -> None:
        super().save(store, overwrite=overwrite)
        self._warn_unless_restorable()

    def add_subjects(self, X: Any, y: Any = None) -> Self:
        """Calibrate new people against each region's template, which does not change. They need the same atlas."""
        model, subjects = self._fitted, self._subjects(X, y)
        if known := sorted(set(subjects.ids) & set(self.subjects_)):
            raise InputError(f"The model has subject {listing(known)} already. Select the new ones.")
        check_atlas(model, subjects)
        self._check_code()
        found = regions_of(subjects, "PiecewiseAlignment")
        pieces = {region: piece_of(model, region) for region in self.estimators_}
        columns = {region: found[region] for region in pieces if region in found}
        each = sum(model.parts[0][kind].nbytes for kind in KINDS) // model.parts[0].sizes["subject"]
        _check_memory(each * len(subjects.ids), "Add fewer at a time, and save the model in between.")
        if not columns:
            raise InputError(
                f"The new subjects have none of the model's regions, which are {listing(pieces)}."
            )
        with Shelves() as shelves:
            packs, live = fit_regions(Job(self._prototype, pieces), subjects, columns, shelves, lasting=False)
            lacking = f"Subject {listing(subjects.ids)} has no voxel here, and gets NaN components."
            packs[0].notes["warnings"] |= {str(region): [lacking] for region in pieces if region not in found}
            grown = with_part(*_with_subjects(model, packs, subjects, lazy=False))
        self._model = grown._replace(live={**(model.live or {}), **live})
        warn_of_regions(_warnings(packs))
        return self

    def transform(
        self, X: Any, *, min_coverage: float = 0.9, check_scale: bool = True, check_people: bool = True
    ) -> xr.DataArray:
        """As for any aligner; `component_region` says whose each component is.

        Voxels are matched by id, so X needs no atlas. A subject's components are NaN in a region of which it
        has no voxel.
        """
        shared = super().transform(
            X, min_coverage=min_coverage, check_scale=check_scale, check_people=check_people
        )
        return with_regions(shared, self._fitted)

    def _unfitted(self) -> Any:
        estimator = RegularizedHyperalignment() if self.estimator is None else self.estimator
        if not isinstance(estimator, SummarisedAligner):
            raise InputError(
                f"estimator must be an aligner for one region, such as RegularizedHyperalignment(), not "
                f"{estimator!r}. For connectivity, use ConnectivityAlignment(PiecewiseAlignment(...))."
            )
        return estimator

    def _stored_parameters(self) -> dict[str, Any]:
        return {"estimator": described(self._unfitted())}

    def _restore(self, feature_map: Any) -> None:
        self.estimator = revived(self._fitted.settings["parameters"]["estimator"], feature_map)
        self._prototype = clone(self.estimator)
        if feature_map is not None:  # without it, the model can still be described
            self._check_code()

    def _check_code(self) -> None:
        """Refuse a missing or another feature map now, and not in the first task."""
        if hasattr(self._prototype, "feature_map"):
            next(iter(self.estimators_.values()))

    def _warn_unless_restorable(self) -> None:
        if (
            hasattr(self._prototype, "feature_map")
            and not next(iter(self.estimators_.values()))._is_restorable()
        ):
            warn(
                "The feature map cannot be rebuilt from the numbers that the store holds, so the stored model "
                "will not transform. Transform with this one, or use a transformer that learns only numbers."
            )

    def _to_shared(self, subjects: Subjects, min_coverage: float) -> tuple[Any, np.ndarray]:
        model = self._fitted
        self._check_code()
        return to_components(model, self._prototype, subjects, min_coverage, self.estimators_.__getitem__)

    def _to_voxels(self, shared: Any, subjects: list[str]) -> Any:
        if type(self._prototype).inverse_transform is not Aligner.inverse_transform:
            raise InputError(f"{type(self._prototype).__name__} has no inverse, so its regions have none.")
        return to_region_voxels(self._fitted, shared, subjects)

    def _of_regions(self, name: str) -> list[Any]:
        """An attribute of each region's aligner, without reading its maps."""
        model = self._fitted
        return [getattr(piece_of(model, r).aligner(self._prototype, [], {}), name) for r in self.estimators_]

    def _side_by_side(self, name: str) -> xr.DataArray:
        model, parts = self._fitted, self._of_regions(name)
        values = np.concatenate([part.values for part in parts], axis=-1)
        coords = parts[0].isel(component=0, drop=True).coords
        whole = xr.DataArray(values, coords, parts[0].dims, parts[0].name)
        return with_regions(whole.assign_coords(component=self._components), model)


class _Estimators(Mapping[int, Any]):
    def __init__(self, model: Model, prototype: Any) -> None:
        self._model, self._prototype = model, prototype
        self._regions = model.state["piece"].values.tolist()

    def __iter__(self) -> Iterator[int]:
        return iter(self._regions)

    def __len__(self) -> int:
        return len(self._regions)

    def __contains__(self, region: object) -> bool:
        return region in self._regions

    def __repr__(self) -> str:
        return f"<a fitted {type(self._prototype).__name__} for region {listing(self._regions)}>"

    def __getitem__(self, region: int) -> Any:
        if region not in self._regions:
            raise KeyError(region)
        model, region, parts = self._model, int(region), []
        for whole in model.parts:
            has_piece = whole["has_piece"].values[:, self._regions.index(region)]
            for layout in np.unique(whole["layout"].values[has_piece]):
                own = whole.isel(subject=has_piece & (whole["layout"].values == layout))
                parts.append(_region_part(own, region, model.settings["layouts"][layout][str(region)]))
        live = {subject: own[region] for subject, own in (model.live or {}).items() if region in own}
        piece = piece_of(model, region)
        table = {name: (("region",), model.state[name].values) for name in TABLE if name in model.state}
        aligner = piece._replace(state=piece.state | table).aligner(self._prototype, parts, live)
        if len(parts) > 1:
            aligner._model = aligner._completed(aligner._model)
        return aligner


def _region_part(whole: xr.Dataset, region: int, record: dict[str, Any]) -> xr.Dataset:
    pages = {kind: fetch(whole[kind].data[:, slice(*record["pages"][kind])]) for kind in KINDS}
    arrays = unpack(record, pages)
    if "mean" in whole:
        columns = np.flatnonzero(fetch(whole["voxel_region"].data[0]) == region)
        arrays = recentred(arrays, fetch(whole["mean"].data[:, columns]))
    dims, ids = arrays["voxel_id"]
    arrays["voxel_region"] = dims, np.full_like(ids, region)
    common = [*COMMON, *(name for name in CONTENT_ARRAYS if name in whole)]
    return xr.Dataset(arrays | {name: whole[name].variable for name in common})


def with_regions(array: xr.DataArray, model: Model) -> xr.DataArray:
    return array.assign_coords(component_region=model.state["component_region"].variable)


def model_bytes(prototype: Any, subjects: Subjects, columns: Mapping[int, np.ndarray]) -> int:
    """Refuse bad parameters before any data is read, and bound the size of the maps."""
    with held_warnings():  # the regions give their own
        needs = prototype._check(prototype._prepared(subjects))
    widths = np.array([own.size for own in columns.values()])
    k = np.minimum(needs.components or needs.most_components, widths)
    first = subjects.has_time.shape[1] if prototype._output(1).keeps_rows else k
    return int(len(subjects.ids) * (widths * (4 * (first + k) + 24)).sum())


def check_size(needed: int, new_store: NewStore | None) -> None:
    """Refuse maps that would not fit where they are to be kept. A store first holds them as scratch files."""
    if new_store:
        check_space(new_store.location, 2 * needed, "Store the model on a larger disk.")
    else:
        _check_memory(needed, "Pass store= to fit, or fewer components.")


def _check_memory(needed: int, advice: str) -> None:
    if needed > (budget := client_budget()):
        raise TooLargeError(
            f"The maps may take {format_bytes(needed)}, and {format_bytes(budget)} can be kept in memory. {advice}"
        )


def _warnings(packs: Sequence[Pack]) -> dict[int, list[str]]:
    return {int(region): own for each in packs for region, own in each.notes["warnings"].items()}


def _shared(settings: dict[str, Any], packs: Sequence[Pack], subjects: Subjects) -> Model:
    """The model without its subjects."""
    pieces, sizes, start = {}, [], 0
    texts: dict[tuple[Any, ...], int] = {}
    for each in packs:
        for region, entry in each.notes["pieces"].items():
            for array in entry["state"].values():
                array[3] = (
                    texts.setdefault(tuple(array[3]), len(texts))
                    if array[2] == "object"
                    else array[3] + start
                )
            pieces[region] = {name: entry[name] for name in ("settings", "state")}
            sizes.append(entry["n_components"])
        start += each.small["state"].size
    if not pieces:
        raise InputError("No region has voxels that vary in two subjects. Check the atlas against the masks.")
    regions = np.array(list(pieces), np.int32)
    state = {
        "piece": regions,
        "component_region": ("component", np.repeat(regions, sizes)),
        "piece_state": ("number", np.concatenate([each.small.pop("state") for each in packs])),
    }
    table = {name: subjects.coords[name].variable for name in TABLE if name in subjects.coords}
    empty = {"layouts": [], "warnings": {}, "one_layout": True}
    return Model(settings | empty | {"pieces": pieces, "texts": list(texts)}, xr.Dataset(state | table), [])


def _with_subjects(
    model: Model, packs: Sequence[Pack], subjects: Subjects, *, lazy: bool
) -> tuple[Model, xr.Dataset]:
    """The model with the layout and warnings of these subjects, and their part."""
    settings, regions, n = model.settings, model.state["piece"].values, len(subjects.ids)
    books = {kind: Book(packs, kind, n) for kind in KINDS}
    layout, has_piece = {}, np.zeros((n, regions.size), bool)
    for number, each in enumerate(packs):
        for region, entry in each.notes["pieces"].items():
            record = entry["record"]
            pages = {kind: [books[kind].edges[number] + n for n in record["pages"][kind]] for kind in KINDS}
            layout[region] = record | {"pages": pages}
            has_piece[:, np.searchsorted(regions, int(region))] = ~np.isin(np.arange(n), entry["absent"])
    if lost := [subject for subject, own in zip(subjects.ids, has_piece, strict=True) if not own.any()]:
        raise InputError(f"Subject {listing(lost)} has no voxel that varies in any region. Leave it out.")
    fields = voxel_fields(subjects, lazy=lazy)
    of_voxel = fetch(subjects.coords["voxel_region"].data)
    places = np.minimum(np.searchsorted(regions, of_voxel), regions.size - 1)
    fields["has_voxel"] = fields["has_voxel"] & (has_piece[:, places] & (regions[places] == of_voxel))
    arrays: dict[str, Any] = {
        kind: (("subject", f"{kind}_page", "cell"), book.lazy() if lazy else book.drain())
        for kind, book in books.items()
    }
    arrays["has_piece"] = ("subject", "piece"), has_piece
    arrays["layout"] = "subject", np.full(n, len(settings["layouts"]))
    seen = seen_rows(subjects.with_rows(np.any([each.small["seen"] for each in packs], axis=0)))
    warnings = dict(settings["warnings"])
    for region, own in _warnings(packs).items():
        warnings[str(region)] = warnings.get(str(region), []) + own
    settings = settings | {"layouts": [*settings["layouts"], layout], "warnings": warnings}
    return model._replace(settings=settings), xr.Dataset(arrays | fields | seen)
