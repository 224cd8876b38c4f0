"""The costs of the GLM and of the region ensembles."""

from typing import Any

import dask.array as da
import numpy as np

from dhyper.core.memory import active_workers, task_budget, task_needs
from dhyper.core.samples import block_reads, is_kept
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import inline
from dhyper.ensemble.classifier import labelled
from dhyper.ensemble.evidence import check_samples
from dhyper.ensemble.multi_region import MultiRegionEnsemble
from dhyper.ensemble.regions import Regions, Samples, Work, columns_by_region, share_out
from dhyper.planning.costs import METADATA_BYTES, Cost, Reading, Step, bookkeeping_bytes
from dhyper.planning.whole import SCIENCE_BYTES
from dhyper.store.new_store import NewStore
from dhyper.task.glm import GLM
from dhyper.task.glm_tasks import size_fit


def glm(
    estimator: GLM, study: Any, design: Any, subjects: Subjects, reading: Reading, new_store: NewStore | None
) -> Cost:
    with inline(max(task_budget(), 1)):  # the designs are made here, since the workers may not exist
        plans = estimator._plans(study, subjects, design, estimator._recipe())
    _, designs, sizes = estimator._designs(subjects, plans)
    with task_needs() as checked:
        heights, pieces = size_fit(subjects, designs, sizes, new_store, pooled=estimator.per == "study")
    n_tasks = len(subjects.ids) * len(pieces)
    results = 4 * sum(heights.values()) * pieces[0].stop * n_tasks
    held = designs.nbytes + (0 if new_store else results)
    step = Step("Fitting the GLM", checked[0], n_tasks, held // max(active_workers().number, 1), 1)
    size = results + designs.nbytes + bookkeeping_bytes(subjects)
    return Cost([step._replace(bytes_read=round(reading.of().sum()))], size, (), SCIENCE_BYTES)


def ensemble(estimator: Any, table: Any, y: Any, region: Any) -> Cost:
    """For MultiRegionEnsemble and MultiRegionClassifier."""
    samples, clusters = Samples.of(table), isinstance(estimator, MultiRegionEnsemble)
    values, regions = samples.values, Regions.of(samples, region)
    n, n_features = values.shape
    work = [Work(columns, None) for columns in columns_by_region(regions.of_feature, len(regions.ids))]
    with task_needs() as checked:
        if clusters:
            check_samples(n, in_tasks=True)
        else:
            rows, labels = labelled(samples, y)
            n = int(rows.sum())
        groups, columns = share_out(work, n)

    total, held, block = values.nbytes, values.nbytes, 0
    if isinstance(values, da.Array):
        block = 2 * values.dtype.itemsize * int(np.prod(values.chunksize))
        if not is_kept(values, columns):
            total, held = (
                values.nbytes * int(block_reads(values, columns) @ values.chunks[1]) // n_features,
                0,
            )
    held //= max(active_workers().number, 1)
    name = "Clustering regions" if clusters else "Fitting regions"
    task = checked[-1] if clusters else checked[-1] // 2  # a classifier makes no shuffled copy
    steps = [Step(name, task + block, len(groups), held, 1, total)]
    if clusters:
        steps.append(Step("Accumulating evidence", checked[0], 1))
        return Cost(steps, METADATA_BYTES + 4 * (len(work) + 1) * (n + 16), (), SCIENCE_BYTES)
    if isinstance(
        values, da.Array
    ):  # its first features are fingerprinted, and checked unless they are marked
        first = values.nbytes * values.chunks[1][0] // n_features * (1 if "fitted" in samples.coords else 2)
        steps.append(Step("Checking for leaks", block, 1, bytes_read=first))
    size = METADATA_BYTES + 220 * n + 8 * n_features * (len(set(labels.tolist())) + 6) + 2**12 * len(work)
    notes = ("The model's size and the tasks' memory are those of a linear classifier.",)
    return Cost(steps, size, () if estimator.estimator is None else notes, SCIENCE_BYTES)
