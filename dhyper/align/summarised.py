"""Aligners that learn from subjects' summaries, in two passes over the data."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from dhyper._version import __version__
from dhyper.align.base import Aligner
from dhyper.align.voxels import voxel_fields, with_part
from dhyper.core.arrays import to_host
from dhyper.core.decompose import LONGEST_EXACT, Route, choose_routes, decompose
from dhyper.core.group import Group, measure_ranks, shared_rank
from dhyper.core.inspection import inspect
from dhyper.core.maps import Output, Rule, check_model_size, make_maps
from dhyper.core.shelf import Shelf, Shelves
from dhyper.core.subjects import Subjects, as_subjects
from dhyper.core.summary import Fold
from dhyper.core.survey import warn_frozen
from dhyper.core.timing import without_baselines
from dhyper.errors import InputError, RankError, listing, warn
from dhyper.guard.marks import seen_rows
from dhyper.store.location import StoreLike
from dhyper.store.model import Model, read_model, write_model
from dhyper.store.new_store import NewStore, check_target

_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Needs(NamedTuple):
    """What an aligner's parameters ask of the first pass."""

    components: int | None  # if the user has fixed them
    most_components: int  # also how far to count each subject's rank
    rank: int | None = None  # of a randomized decomposition
    exact: bool = False  # whether to refuse a randomized one
    linear: bool = True  # whether a subject's rank bounds the components
    randomized: bool = False  # whether to take a randomized decomposition even of a short series

    def routes(self, subjects: Subjects) -> list[Route]:
        return choose_routes(
            subjects, self.rank, exact=self.exact, longest=0 if self.randomized else LONGEST_EXACT
        )


class Learned(NamedTuple):
    template: np.ndarray  # what the rules are given; it may have more columns than there are components
    n_components: int
    facts: dict[str, Any]  # JSON
    arrays: Mapping[str, Any] = _NOTHING  # as for xarray.Dataset
    own: Mapping[str, Any] = _NOTHING  # by subject, for its rule


class Source(NamedTuple):
    """What is summarised, which is the voxels unless an aligner makes features of them."""

    subjects: Subjects
    arrays: Mapping[str, Any] = _NOTHING  # for the model's part
    live: Mapping[str, Any] = _NOTHING  # code, by subject


class SummarisedAligner(Aligner):
    """The steps of a fit. Subclasses give the methods that raise NotImplementedError here."""

    _timed: ClassVar[bool] = True  # whether row t is the same moment for everyone

    def _check(self, subjects: Subjects) -> Needs:
        """Refuse bad parameters, and data that they cannot fit. No data has been read."""
        raise NotImplementedError

    def _learn(self, group: Group) -> Learned:
        raise NotImplementedError

    def _rule(self, learned: Learned, subject: str, labels: np.ndarray) -> Rule:
        """The function from a subject's summary and the template to its weights. It is sent to workers."""
        raise NotImplementedError

    def _prepared(self, subjects: Subjects) -> Subjects:
        """The subjects with just the rows to fit on."""
        raise NotImplementedError

    def _state(self, subjects: Subjects, learned: Learned, signature: np.ndarray | None) -> dict[str, Any]:
        """The arrays that hold the template."""
        raise NotImplementedError

    def _meet(self, subjects: Subjects) -> tuple[Subjects, np.ndarray, np.ndarray | None]:
        """New subjects with just the rows to calibrate on, and the template and its signature for them."""
        raise NotImplementedError

    @property
    def ridge_(self) -> float | None:
        """The ridge that was used; None if `epsilon` was given, or the method has none."""
        return self._fitted.settings["facts"].get("ridge")

    @property
    def reliability_(self) -> xr.DataArray:
        """Each component's correlation between subjects on held-out rows; NaN where none was measured."""
        state = self._fitted.state
        values = (
            state["reliability"].values if "reliability" in state else np.full(self.n_components_, np.nan)
        )
        return xr.DataArray(values, {"component": self._components}, name="reliability")

    def fit(self, X: Any, y: Any = None, *, store: StoreLike | None = None, overwrite: bool = False) -> Self:
        """Learn the shared space and each subject's map into it.

        X is a study, its `bold`, `{subject: array}` or a list of (time, voxel) arrays. `y` stands in for the
        study's `label`. With `store`, the workers write the model there, it is never whole in memory, and a
        fit that was stopped resumes. `overwrite` lets it replace a finished model.
        """
        if store is not None:
            check_target(store, "model", overwrite=overwrite)
        subjects, source, needs = self._admit(self._subjects(X, y))
        routes = needs.routes(source.subjects)
        with ExitStack() as stack:
            new_store = None
            if store is not None:
                key = tokenize(source.subjects.token(), routes, __version__)
                new_store = stack.enter_context(NewStore(store, "model", overwrite=overwrite, resume_key=key))
            output = self._output(needs.components or needs.most_components)
            check_model_size(source.subjects, output, new_store, "Pass store= to fit, or fewer components.")
            seen = seen_rows(
                subjects
            )  # it refuses one person under two ids, so it comes before the long work
            shelves = stack.enter_context(Shelves(new_store.scratch if new_store else None))
            shelf = decompose(source.subjects, routes, shelves)
            group, signature = self._group(source.subjects, shelf, shelves, routes, needs)
            learned = self._learn(group)
            _warn_of_low_ranks(group, needs, learned.n_components)
            settings = {
                "estimator": type(self).__name__,
                "parameters": self._stored_parameters(),
                "facts": learned.facts,
                "needs": needs._asdict(),
                "numbered": subjects.numbered,
                "one_layout": True,
            }
            table = {
                name: subjects.coords[name].variable
                for name in ("region", "region_name")
                if name in subjects.coords
            }
            state = xr.Dataset(self._state(subjects, learned, signature) | table | dict(learned.arrays))
            part = self._part(subjects, source, shelf, learned, new_store).assign(seen)
            model = self._completed(Model(json.loads(json.dumps(settings, default=_plain)), state, [part]))
            self._model = (read_model(write_model(new_store, model)) if new_store else model)._replace(
                live=dict(source.live)
            )
        return self

    def add_subjects(self, X: Any, y: Any = None) -> Self:
        """Calibrate new people against the template, which does not change, nor does anyone else's map.

        Rows of a study are matched to a template over time by run name and place in the run; others are not used.
        """
        model, k = self._fitted, self.n_components_
        subjects = self._subjects(X, y)
        if known := sorted(set(subjects.ids) & set(self.subjects_)):
            raise InputError(f"The model has subject {listing(known)} already. Select the new ones.")
        subjects, template, signature = self._meet(subjects)
        source = self._source(subjects)
        needs = Needs(**model.settings["needs"])._replace(components=None, most_components=k)
        advice = "Add fewer at a time, and save the model in between."
        check_model_size(source.subjects, self._output(k), None, advice)
        seen = seen_rows(subjects)
        with Shelves() as shelves:
            routes = needs.routes(source.subjects)
            shelf = decompose(source.subjects, routes, shelves)
            group, _ = self._group(source.subjects, shelf, shelves, routes, needs, signature)
            _warn_of_low_ranks(group, needs, k)
            part = self._part(subjects, source, shelf, Learned(template, k, model.settings["facts"]), None)
        self._model = self._completed(with_part(model, part.assign(seen)))._replace(
            live={**(model.live or {}), **source.live}
        )
        return self

    def _subjects(self, X: Any, y: Any = None) -> Subjects:
        return as_subjects(X, y, ragged=not self._timed)

    def _admit(self, subjects: Subjects) -> tuple[Subjects, Source, Needs]:
        if len(subjects.ids) < 2:
            raise InputError(
                f"Alignment needs at least 2 subjects, and there is only {listing(subjects.ids)}."
            )
        subjects = self._prepared(subjects)
        needs = self._check(subjects)
        source = self._source(subjects)
        if source.subjects is not subjects:
            needs = self._check(source.subjects)
        _check_size(source.subjects, needs)
        return subjects, source, needs

    def _source(self, subjects: Subjects) -> Source:
        return Source(subjects)

    def _output(self, k: int) -> Output:
        return Output(k)

    def _stored_parameters(self) -> dict[str, Any]:
        return self.get_params(deep=False)

    def _completed(self, model: Model) -> Model:
        """The model with whatever follows from all its subjects."""
        return model

    def _predictor(
        self, learned: Learned, subject: str, labels: np.ndarray
    ) -> Callable[[Fold, Any], np.ndarray]:
        """The function from a Fold and the template to what `transform` would make of the held-out rows."""
        return partial(predict, self._rule(learned, subject, labels))

    def _group(
        self,
        subjects: Subjects,
        shelf: Shelf,
        shelves: Shelves,
        routes: list[Route],
        needs: Needs,
        signature: np.ndarray | None = None,
    ) -> tuple[Group, np.ndarray | None]:
        """Warn of faults in the summaries, and refuse too low a rank.

        A template over time is learned without the baselines of runs, so the maps take those to nothing shared.
        """
        if not subjects.numbered:  # a study was checked when it was ingested
            for subject, ids in zip(
                subjects.ids, subjects.coords["row_id"].values * subjects.has_time, strict=True
            ):
                warn_frozen(subject, ids)
        run, labels = subjects.coords["run"].values, subjects.coords["label"].values
        ranks, found, baselines = inspect(
            shelf, run, needs.most_components, timed=self._timed, reference=signature
        )
        order = sorted(range(len(routes)), key=subjects.ids.__getitem__)
        widths = np.array([route.rank for route in routes])[order]
        group = Group(shelf, shelves, subjects.has_time[order], labels[order], run, widths, ranks)
        if self._timed and signature is None and any(baselines):
            if baselines.dwarfing and not needs.linear:
                raise InputError(
                    "A nonlinear kernel would align the baselines of runs. Standardize each run, as "
                    "from_arrays(..., run=...) does."
                )
            group = group.derive(without_baselines, run, baselines.dwarfing, step="Removing baselines")
            ranks = measure_ranks(group, needs.most_components)
            group = replace(group, ranks=ranks)
        if needs.linear and needs.components and (most := shared_rank(ranks)) < needs.components:
            subject = list(shelf.entries)[(ranks == most).argmax()]
            raise RankError(
                f"n_components is {needs.components}, and no two subjects have so many directions: the data of "
                f"subject {subject!r} have numerical rank {most}. Ask for no more than that; or standardize, if "
                "a few voxels drown the others.",
                most,
            )
        return group, found

    def _part(
        self, subjects: Subjects, source: Source, shelf: Shelf, learned: Learned, new_store: NewStore | None
    ) -> xr.Dataset:
        labels = subjects.coords["label"].values
        rules = [self._rule(learned, subject, own) for subject, own in zip(subjects.ids, labels, strict=True)]
        maps = make_maps(
            source.subjects, shelf, rules, learned.template, self._output(learned.n_components), new_store
        )
        return maps.assign(voxel_fields(subjects, lazy=new_store is not None) | dict(source.arrays))


def predict(rule: Rule, fold: Fold, template: Any) -> np.ndarray:
    weights = rule(fold.train, template)
    return to_host(fold.mapped(weights.forward)) + weights.offset


def _check_size(subjects: Subjects, needs: Needs) -> None:
    limits = subjects.has_time.sum(axis=1) - 1
    limits = np.minimum(limits, subjects.n_voxels) if needs.linear else limits
    if needs.components and needs.components > (most := shared_rank(limits)):
        index = int((limits == most).argmax())
        raise RankError(
            f"n_components is {needs.components}, and the rank is at most {most}: subject "
            f"{subjects.ids[index]!r} has {subjects.has_time[index].sum()} time points and "
            f"{subjects.n_voxels[index]} voxels to fit on.",
            most,
        )


def _warn_of_low_ranks(group: Group, needs: Needs, k: int) -> None:
    low = np.array(group.subjects, object)[group.ranks < min(k, needs.most_components)]
    if needs.linear and low.size:
        warn(
            f"Subject {listing(low)} has fewer voxels, time points or independent directions than the {k} "
            "components. Its data fill only part of the shared space, so expect it to score lower."
        )


def _plain(value: Any) -> Any:
    """A NumPy parameter in JSON's terms."""
    return value.tolist()
