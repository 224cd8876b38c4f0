"""The cost of an aligner that learns from subjects' summaries, on a whole brain or on one region."""

import numpy as np

from dhyper.align.discriminant import LocalDiscriminantHyperalignment
from dhyper.align.generalized import GeneralizedHyperalignment
from dhyper.align.kernel import KernelHyperalignment
from dhyper.align.orthogonal import ProcrustesHyperalignment
from dhyper.align.summarised import Needs, SummarisedAligner
from dhyper.core.decompose import SPAN_VOXELS, Route, block_bytes, factor_bytes, square_bytes
from dhyper.core.maps import GATHER_BYTES, Output, check_model_size
from dhyper.core.memory import active_workers, task_needs
from dhyper.core.subjects import Subjects
from dhyper.core.tuning import MOST_COMPONENTS, RIDGES
from dhyper.deep.hyperalignment import DeepHyperalignment
from dhyper.planning.costs import Cost, Step, bookkeeping_bytes, shelf_bytes, waiting
from dhyper.planning.featured import with_features, without_reading
from dhyper.store.new_store import NewStore
from dhyper.task.derived import voxel_slices

SCIENCE_BYTES = 100 * 2**20  # scikit-learn and SciPy, once a task imports an estimator
_TORCH_BYTES = 300 * 2**20  # its build for the CPU


def whole_brain(
    estimator: SummarisedAligner, subjects: Subjects, reads: np.ndarray, new_store: NewStore | None
) -> Cost:
    """`reads` has the bytes of one pass over each subject."""
    if featured := isinstance(estimator, GeneralizedHyperalignment):
        estimator = without_reading(estimator)
    with task_needs() as checked:
        subjects, source, needs = estimator._admit(subjects)
    routes = needs.routes(source.subjects)
    output = estimator._output(needs.components or needs.most_components)
    check_model_size(source.subjects, output, new_store, "Pass store= to fit, or fewer components.")

    first = first_pass(source.subjects, routes, reads, stored=bool(new_store))
    learning = _learning(estimator, source.subjects, routes, needs, checked, stored=bool(new_store))
    steps = [
        first,
        learning,
        _mapping(source.subjects, routes, output, learning, reads, stored=bool(new_store)),
    ]
    n_subjects, n_times = subjects.has_time.shape
    pieces = _pieces(source.subjects, output)
    padded = output.nbytes(source.subjects) * len(pieces) * pieces[0].stop // pieces[-1].stop
    size = padded + bookkeeping_bytes(subjects) + shared_bytes(estimator, n_subjects, n_times, needs)
    if featured:
        steps = with_features(steps, subjects, source.subjects, reads)
        size += sum(np.asarray(values).nbytes for _, values in source.arrays.values())
    notes = (
        () if needs.components else (f"n_components is left to the fit, and may be {output.n_components}.",)
    )
    return Cost(steps, size, notes, library_bytes(estimator))


def library_bytes(estimator: SummarisedAligner) -> int:
    if isinstance(estimator, DeepHyperalignment):
        return SCIENCE_BYTES + _TORCH_BYTES
    return SCIENCE_BYTES * (
        type(estimator).__name__ in ("ClassicalHyperalignment", "GeneralizedHyperalignment")
    )


def shared_bytes(estimator: SummarisedAligner, n_subjects: int, n_times: int, needs: Needs) -> int:
    """A model's arrays that do not lie along the voxels: the template, and what each subject has of its own."""
    k = needs.components or needs.most_components
    if isinstance(estimator, LocalDiscriminantHyperalignment):
        return 8 * (n_subjects + 1) * (k + 2) * (k + 1) + 8 * n_subjects**2
    own = k
    if isinstance(estimator, KernelHyperalignment):
        own += (n_times + 1) * (k + 1)
    if isinstance(estimator, DeepHyperalignment):
        widths = [*estimator.hidden_layers, k]
        own += widths[0] + int(np.dot(np.add(widths[:-1], 1), widths[1:]))
    template = n_times * (needs.most_components + 14)  # with its signature, and the rows' coordinates
    return 8 * (template + n_subjects * own + (len(RIDGES) + 1) * min(k, MOST_COMPONENTS))


def first_pass(subjects: Subjects, routes: list[Route], reads: np.ndarray, *, stored: bool) -> Step:
    n_spans = [len(source.spans(SPAN_VOXELS)) for source in subjects.data]
    sums = waiting(max(n_spans)) * 2 * max(route.summary_bytes for route in routes)
    return Step(
        "Decomposing subjects",
        # A route allows for factorising its Gram matrix. Adding one up takes two float64 matrices fewer.
        max(route.task_bytes - 4 * route.summary_bytes * (route.name == "gram") for route in routes),
        sum(n_spans),
        sums + _summaries_bytes(routes, stored=stored),
        max(route.passes for route in routes),
        round(reads @ [route.passes for route in routes]),
    )


def _summaries_bytes(routes: list[Route], *, stored: bool) -> int:
    """With a store, they are its checkpoint."""
    return (
        0 if stored else shelf_bytes(max(route.summary_bytes for route in routes), len(routes), stored=False)
    )


def _learning(
    estimator: SummarisedAligner,
    subjects: Subjects,
    routes: list[Route],
    needs: Needs,
    checked: list[int],
    *,
    stored: bool,
) -> Step:
    """`checked` has what the estimator has asked for its tasks. Any may also factorise one summary."""
    n_subjects, n_times = subjects.has_time.shape
    square = square_bytes(n_times) in checked
    task = max(*checked, *map(_factorising_bytes, routes, subjects.has_time.sum(axis=1).tolist()))
    if square or isinstance(estimator, ProcrustesHyperalignment):
        part = 8 * n_times * (n_times if square else needs.most_components)
    else:
        part = 8 * n_times * min(max(5 * needs.most_components, needs.rank or 100), n_times)
    derived = 2 * max(route.summary_bytes for route in routes)
    shelves = _summaries_bytes(routes, stored=stored) + shelf_bytes(derived, n_subjects, stored=stored)
    return Step("Learning the template", task, n_subjects * len(RIDGES), waiting(n_subjects) * part + shelves)


def _factorising_bytes(route: Route, n_rows: int) -> int:
    return square_bytes(n_rows) if route.name == "gram" else factor_bytes(n_rows, route.rank)


def _pieces(subjects: Subjects, output: Output) -> list[slice]:
    return voxel_slices(subjects.data, next(iter(output.arrays(subjects).values()))[1][2])


def _mapping(
    subjects: Subjects,
    routes: list[Route],
    output: Output,
    learning: Step,
    reads: np.ndarray,
    *,
    stored: bool,
) -> Step:
    (n_subjects, n_times), pieces = subjects.has_time.shape, _pieces(subjects, output)
    whole = output.nbytes(subjects)
    piece = whole // n_subjects * pieces[0].stop // pieces[-1].stop
    block = min(block_bytes(n_times), 12 * n_times * pieces[-1].stop)
    # A piece as it is filled, and as it is cut, encoded and checksummed or sent.
    task = max(block + 4 * piece, learning.task_bytes)
    held = 8 * n_times * (2 * output.n_components + output.further) * min(n_subjects, 4)
    held += _summaries_bytes(routes, stored=stored)
    if not stored and (n_workers := active_workers().number):
        # Results wait for the client, and are copied as they are sent.
        held += 2 * max(min(GATHER_BYTES, whole), whole // n_subjects // n_workers)
    return Step("Making the maps", task, n_subjects * len(pieces), held, 1, round(reads.sum()))
