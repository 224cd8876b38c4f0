"""Searchlight hyperalignment."""

import json
import warnings
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr
from dask.tokenize import tokenize
from scipy.sparse import csr_array

from dhyper._version import __version__
from dhyper.align.anatomy import all_voxels, check_grid, find_structures
from dhyper.align.base import Aligner
from dhyper.align.rows import check_rows, common_labels, shared_rows, template_rows
from dhyper.align.voxels import voxel_coords, voxel_fields, with_part
from dhyper.core.apply import check_voxels
from dhyper.core.blocks import fetch, fetch_rows
from dhyper.core.decompose import Route, choose_routes, decompose
from dhyper.core.inspection import inspect
from dhyper.core.searchlight_apply import apply_maps, fitted_subjects, sparse_map
from dhyper.core.searchlight_fit import Fit, check_size, frozen_template
from dhyper.core.searchlights import Searchlights, place
from dhyper.core.shelf import Shelves
from dhyper.core.subjects import Subjects, as_subjects
from dhyper.core.tiles import Layout, Reader
from dhyper.errors import DataWarning, InputError, check_count, check_positive, listing, warn
from dhyper.guard.marks import mark_rows, seen_rows
from dhyper.guard.outputs import noting_marks
from dhyper.store.location import StoreLike
from dhyper.store.model import Model, joined, read_model, write_model
from dhyper.store.new_store import NewStore, check_target

_DIMS = ("subject", "time", "voxel")
_TIME_FIELDS = ("time", "run", "run_name", "run_row", "t_r")
_INSPECTED_RANK = 50
_INSPECTED_ROWS = 2048  # longer series are sketched, so that a mere inspection needs no large workers
_SMALLER = "Use a smaller radius. "


class SearchlightAlignment(Aligner, method="searchlight"):
    """Orthogonal maps of overlapping neighbourhoods, averaged by distance into one sparse map per subject.

    Subjects are on one grid, and the shared space is that grid: `transform` gives (subject, time, voxel).
    Every searchlight rotates onto its part of one template over all voxels, so neighbours agree in orientation.

    Parameters
    ----------
    radius : float
        In mm: in a straight line in a volume, and along the mesh on a surface.
    spacing : float, optional
        The least distance between centres, in mm. By default the radius, the widest that gives every voxel
        some weight. At the voxel size or less, every voxel is a centre.
    meshes : sequence or mapping, optional
        For surface data: `(left, right)` or `{structure: mesh}`. A mesh is a file, a GIFTI image, a nilearn
        mesh or `(coordinates, triangles)`. Only `fit` needs them, and they are not stored.
    n_iter : int
        Rounds of rotating everyone onto the mean. The first mean is that of the data as they are.

    Attributes
    ----------
    template_, searchlights_, subjects_, n_components_
    """

    def __init__(
        self, *, radius: float = 9.0, spacing: float | None = None, meshes: Any = None, n_iter: int = 3
    ) -> None:
        self.radius = radius
        self.spacing = spacing
        self.meshes = meshes
        self.n_iter = n_iter

    @property
    def n_components_(self) -> int:
        """The number of voxels in the template."""
        return self._fitted.state.sizes["template_voxel"]

    @property
    def ridge_(self) -> None:
        """Rotations have none."""
        return None

    @property
    def maps_(self) -> xr.DataArray:
        raise AttributeError("A searchlight model has no dense maps_. Use sparse_map(subject).")

    @property
    def template_(self) -> xr.DataArray:
        """(time, voxel) over everyone's voxels, by rising `voxel_id`; lazy if the model is in a store.

        A row or a voxel that no fit used is NaN. A single cell that no subject had is its voxel's mean.
        """
        state, first = self._fitted.state, self._fitted.parts[0]
        coords: dict[str, Any] = {name: state[name].variable for name in (*_TIME_FIELDS, "label")}
        coords |= {name: first[name].values[0] for name in ("geometry", "space_id")}
        coords["voxel_id"] = ("voxel", state["searchlight_voxel_id"].values)
        values = state["template"].variable
        counts = values.count("time")
        means = values.sum("time") / counts.where(counts > 0).astype(np.float32)
        filled = values.fillna(means).where(state["shared_rows"].variable)
        return xr.DataArray(filled.data, coords, _DIMS[1:], "template")

    @property
    def searchlights_(self) -> xr.DataArray:
        """(subject, searchlight): how many voxels were fitted, with each one's `centre` id and `n_members`."""
        state, counts = self._fitted.state, joined(self._fitted.parts, ["n_fitted"])["n_fitted"]
        return counts.assign_coords(
            centre=state["searchlight_centre"].variable, n_members=state["searchlight_size"].variable
        )

    def sparse_map(self, subject: str) -> csr_array:
        """One subject's map from centred voxels to the shared space. Rows and columns go by `voxel_id`."""
        [own] = fitted_subjects(self._fitted.parts, [str(subject)])
        n_cells = int(np.prod(json.loads(own.value("geometry"))["shape"]))
        return sparse_map(Searchlights.of(self._fitted.state), own, n_cells)

    def fit(self, X: Any, y: Any = None, *, store: StoreLike | None = None, overwrite: bool = False) -> Self:
        """Learn the template and each subject's map onto it, from a study or its `bold`.

        With `store`, the workers write the model there, it is never whole in memory, and a fit that was
        stopped resumes. `overwrite` lets it replace a finished model.
        """
        parameters = self._parameters()
        if store is not None:
            check_target(store, "model", overwrite=overwrite)
        subjects, labels, lights, routes = self._sized(self._subjects(X, y))
        coords, reader = subjects.coords, Reader(subjects, lights)
        with ExitStack() as stack:
            new_store = None
            if store is not None:
                key = tokenize(
                    subjects.token(), coords["voxel_id"].data, lights.arrays(), routes, __version__
                )
                resume_key = f"searchlight-{key}-{self.n_iter}"
                new_store = stack.enter_context(
                    NewStore(store, "model", overwrite=overwrite, resume_key=resume_key)
                )
            n_subjects, n_rows = subjects.has_time.shape
            check_size(lights, n_subjects, n_rows, new_store, "Pass store= to fit.")
            shelves = stack.enter_context(Shelves(new_store.scratch if new_store else None))
            signature = _inspect(subjects, routes, shelves, None)
            fit = Fit(reader, lights, shelves, new_store)
            template = fit.refine(self.n_iter)
            part = _part(reader, lights, fit.make_maps(partial(fit.by_tile, template)))
            state: dict[str, Any] = {name: ("time", coords[name].values) for name in _TIME_FIELDS}
            state |= {name: coords[name].variable for name in ("region", "region_name") if name in coords}
            state |= {"label": ("time", labels), "signature": (("time", "trend"), signature)}
            state["shared_rows"] = ("time", subjects.has_time.any(axis=0))
            settings = {
                "estimator": type(self).__name__,
                "parameters": parameters,
                "facts": {},
                "numbered": subjects.numbered,
                "one_layout": True,
            }
            model = Model(settings, xr.Dataset(state | lights.arrays() | fit.keep(template)), [part])
            self._model = read_model(write_model(new_store, model)) if new_store else model
        return self

    def _sized(self, subjects: Subjects) -> tuple[Subjects, np.ndarray, Searchlights, list[Route]]:
        """The subjects with just the rows to fit on, their labels, and how it is cut up. No data is read."""
        if len(subjects.ids) < 2:
            raise InputError(f"Searchlights align 2 or more subjects, not only {listing(subjects.ids)}.")
        subjects = shared_rows(subjects)
        coords = subjects.coords
        labels = common_labels(subjects.ids, coords["label"].values, subjects.has_time, coords["time"].values)
        return subjects, labels, self._place(subjects), _routes(subjects)

    def _parameters(self) -> dict[str, Any]:
        """Checked, and as they are stored."""
        check_positive("radius", self.radius)
        check_positive("spacing", self.spacing, None)
        check_count("n_iter", self.n_iter)
        if self.spacing is not None and self.spacing > self.radius:
            raise InputError(
                f"A spacing of {self.spacing:g} mm would leave voxels between searchlights of radius "
                f"{self.radius:g} mm. Use at most the radius."
            )
        spacing = None if self.spacing is None else float(self.spacing)
        return {"radius": float(self.radius), "spacing": spacing, "n_iter": int(self.n_iter)}

    def _place(self, subjects: Subjects) -> Searchlights:
        grid, n_rows = str(subjects.coords["geometry"].values[0]), subjects.has_time.shape[1]
        check_grid(subjects, grid, f"subject {subjects.ids[0]!r}")
        voxel_id = all_voxels(subjects)
        structures = find_structures(grid, voxel_id, self.meshes)
        lights = place(voxel_id, structures, float(self.radius), float(self.spacing or self.radius), n_rows)
        lights.check_memory(n_rows, _SMALLER)
        return lights

    def add_subjects(self, X: Any, y: Any = None) -> Self:
        """Calibrate new people against the template, which does not change, nor does anyone else's map.

        Rows are matched by run name and place in the run. Rows and voxels that the template lacks are not used.
        """
        model = self._fitted
        state, subjects = model.state, self._subjects(X, y)
        if known := sorted(set(subjects.ids) & set(self.subjects_)):
            raise InputError(f"Subject {listing(known)} is in the model already. Select the new ones.")
        check_grid(subjects, model.parts[0]["geometry"].values[0], "the model")
        rows = template_rows(subjects, state, numbered=model.settings["numbered"])
        usable = (rows >= 0) & state["shared_rows"].values[rows]
        subjects = subjects.with_rows(subjects.has_time & usable)
        check_rows(subjects.ids, subjects.has_time, "that the template has too")
        common_labels(
            ["the template", *subjects.ids],
            np.vstack([state["label"].values[rows], subjects.coords["label"].values]),
            np.vstack([usable, subjects.has_time]),
            subjects.coords["time"].values,
        )
        lights = Searchlights.of(state)
        lights.check_memory(rows.size, "Select the template's time points. ")
        check_size(lights, len(subjects.ids), 0, None, "Add fewer at a time, and save the model in between.")
        reader = Reader(subjects, lights)
        with Shelves() as shelves:
            _inspect(subjects, _routes(subjects), shelves, state["signature"].values[rows] * usable[:, None])
            template = frozen_template(lights, state["template"].data, rows)
            maps = Fit(reader, lights, shelves, None).make_maps(template)
        self._model = with_part(model, _part(reader, lights, maps))
        return self

    def transform(
        self, X: Any, *, min_coverage: float = 0.9, check_scale: bool = True, check_people: bool = True
    ) -> xr.DataArray:
        """Map any rows of any known subjects: a lazy (subject, time, voxel) array with X's coordinates.

        Voxels are matched by id. A fitted voxel that is now absent counts as its mean; the `coverage`
        coordinate gives the share that is present, which must reach `min_coverage`. A voxel that is absent
        or was not fitted is NaN, and False in `has_voxel`. The marks and checks are those of any aligner.
        """
        subjects = self._subjects(X)
        values, coverage = self._apply(subjects, None, min_coverage)
        marks = self._marks(subjects, check_scale, check_people)
        own = voxel_coords(self._fitted, subjects.ids)
        vectors = [each[name].data for each in (subjects.coords, own) for name in ("voxel_id", "has_voxel")]
        has_voxel = [
            present & np.isin(ids, fitted_ids[fitted])
            for ids, present, fitted_ids, fitted in zip(*map(fetch_rows, vectors), strict=True)
        ]
        coords = _coords(subjects, _DIMS) | {
            "has_voxel": subjects.coords["has_voxel"].variable.copy(data=np.array(has_voxel)),
            "coverage": xr.Variable("subject", coverage),
        }
        return noting_marks(xr.DataArray(values, coords | marks.coordinates(), _DIMS, "shared"))

    def inverse_transform(self, shared: xr.DataArray, *, min_coverage: float = 0.9) -> xr.DataArray:
        """Shared rows in the fitted voxels of the subjects that they name: lazy (subject, time, voxel).

        Each searchlight is rotated back, and those are averaged. To see one person's rows in another's brain,
        give them the other's id. `shared` must have `min_coverage` of that person's voxels.
        """
        if not isinstance(shared, xr.DataArray) or not {"subject", "voxel_id"} <= set(shared.coords):
            raise InputError(
                "inverse_transform takes a DataArray with its subjects and voxel_id, as transform gives. "
                "For the template, use template_.expand_dims(subject=model.subjects_)."
            )
        subjects = as_subjects(shared)
        own = voxel_coords(self._fitted, subjects.ids) if set(subjects.ids) <= set(self.subjects_) else {}
        values, coverage = self._apply(subjects, own, min_coverage)
        coords = _coords(subjects, _DIMS[:2]) | own | {"coverage": ("subject", coverage)}
        marks = mark_rows(replace(subjects, guarded=False), self._fitted.parts)  # these are not its voxels
        return noting_marks(xr.DataArray(values, coords | marks.coordinates(), _DIMS, "bold"))

    def _apply(self, subjects: Subjects, back_to: Any, min_coverage: float) -> tuple[Any, np.ndarray]:
        """Into the shared space, in the subjects' own columns; or out of it, into these voxel coordinates."""
        check_positive("min_coverage", min_coverage, 0, 0.0)
        if min_coverage > 1:
            raise InputError(f"min_coverage is a share, so at most 1, not {min_coverage!r}.")
        fitted = fitted_subjects(self._fitted.parts, subjects.ids)
        coverage, _ = check_voxels(subjects, fitted, min_coverage)
        lights = Searchlights.of(self._fitted.state)
        reader, inverse = Reader(subjects, lights), back_to is not None
        into = Layout(lights, back_to) if inverse else reader.layout
        n_voxels = (back_to if inverse else subjects.coords)["voxel_id"].shape[1]
        return apply_maps(reader, lights, fitted, into, n_voxels, inverse=inverse), coverage


def _coords(subjects: Subjects, dims: tuple[str, ...]) -> dict[Any, Any]:
    return {
        name: each.variable for name, each in subjects.coords.coords.items() if set(each.dims) <= set(dims)
    }


def _routes(subjects: Subjects) -> list[Route]:
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # the maps use no summary
        return choose_routes(subjects, _INSPECTED_RANK, exact=False, longest=_INSPECTED_ROWS)


def _inspect(
    subjects: Subjects, routes: list[Route], shelves: Shelves, signature: np.ndarray | None
) -> np.ndarray | None:
    """One quick pass that finds stray values, lags and baselines before the long work."""
    shelf = decompose(subjects, routes, shelves)
    _, found, baselines = inspect(shelf, subjects.coords["run"].values, 1, timed=True, reference=signature)
    if signature is None and baselines.dwarfing:
        raise InputError(
            "The runs differ in their baselines, which searchlights would align instead of the signal. "
            "Ingest the study with standardize=True, and name every run."
        )
    return found


def _part(reader: Reader, lights: Searchlights, maps: xr.Dataset) -> xr.Dataset:
    """The model's arrays for these subjects. Warns of what could not be fitted."""
    subjects = reader.subjects
    fields = voxel_fields(subjects, lazy=False)
    fitted = maps["scale"].values > 0
    has_voxel = np.zeros(fields["has_voxel"].shape, bool)
    for own, columns, used in zip(has_voxel, reader.layout.each(), fitted, strict=True):
        own[columns[used]] = True
    if none := [subject for subject, own in zip(subjects.ids, has_voxel, strict=True) if not own.any()]:
        raise InputError(
            f"Subject {listing(none)} has no voxel that varies and is in the template. Check masks."
        )
    lost = fetch(fields["has_voxel"].data).sum(axis=1) - has_voxel.sum(axis=1)
    if lost.any():
        warn(
            f"Voxels that are constant in the fitted rows, or outside the template, are left out: "
            f"{_by_subject(subjects, lost)}. They are NaN in the shared space."
        )
    counts = np.array([lights.count(used) for used in fitted])
    in_mask = np.array([np.isin(lights.centre, ids) for ids in fields["voxel_id"].values])
    if (constant := (in_mask & (counts == 0)).sum(axis=1)).any():
        warn(
            f"Some searchlights are constant, and have nothing to align: {_by_subject(subjects, constant)}. "
            "The others are fitted. searchlights_ shows which."
        )
    fields |= {
        "has_voxel": xr.Variable(_DIMS[::2], has_voxel),
        "n_fitted": xr.Variable(("subject", "searchlight"), counts),
    }
    return maps.assign(fields | seen_rows(subjects))


def _by_subject(subjects: Subjects, counts: np.ndarray) -> str:
    some = np.flatnonzero(counts)
    return f"{listing(counts[some])} in subject {listing(subjects.ids[index] for index in some)}"
