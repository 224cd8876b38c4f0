"""The costs of the GLM and of the region ensembles."""

import dask.array as da
import numpy as np
from numpy.typing import ArrayLike

from dhyper.core.memory import active_workers, task_budget, task_needs
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import inline
from dhyper.ensemble.classifier import MultiRegionClassifier, labelled
from dhyper.ensemble.consensus import MultiRegionEnsemble, check_samples
from dhyper.ensemble.regions import FeatureRegions, batch_regions
from dhyper.ensemble.samples import Samples, TableLike, block_reads, is_kept
from dhyper.planning.costs import METADATA_BYTES, Cost, Reading, Step, bookkeeping_bytes
from dhyper.planning.whole import SCIENCE_BYTES
from dhyper.store.new_store import NewStore
from dhyper.task.betas import size_fit
from dhyper.task.glm import GLM
from dhyper.task.runs import Data, DesignLike


def glm(
    estimator: GLM,
    study: Data,
    design: DesignLike | None,
    subjects: Subjects,
    reading: Reading,
    new_store: NewStore | None,
) -> Cost:
    with inline(max(task_budget(), 1)):  # the designs are made here, since the workers may not exist
        *_, designs = estimator._designs(study, subjects, design, estimator._design_options())
    pooled = estimator.per == "study"
    with task_needs() as checked:
        rows, spans = size_fit(subjects, designs, new_store, pooled=pooled, noise=estimator.noise_model)
    n_tasks = len(subjects.ids) * len(spans)
    results = 4 * sum(rows.values()) * spans[0].stop * n_tasks
    held = designs.nbytes + (0 if new_store else results)
    step = Step("Fitting the GLM", checked[0], n_tasks, held // max(active_workers().number, 1), 1)
    size = results + designs.nbytes + bookkeeping_bytes(subjects)
    return Cost([step._replace(bytes_read=round(reading.of().sum()))], size, (), SCIENCE_BYTES)


def ensemble(
    estimator: MultiRegionEnsemble | MultiRegionClassifier,
    table: TableLike,
    y: ArrayLike | None,
    region: ArrayLike | None,
) -> Cost:
    samples, clusters = Samples.of(table), isinstance(estimator, MultiRegionEnsemble)
    values, regions = samples.values, FeatureRegions.of(samples, region)
    n, n_features = values.shape
    jobs = regions.seeded_jobs(0)
    with task_needs() as checked:
        if clusters:
            check_samples(n, in_tasks=True)
        else:
            rows, labels = labelled(samples, y)
            n = int(rows.sum())
        groups, columns = batch_regions(jobs, n)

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
        return Cost(steps, METADATA_BYTES + 4 * (len(jobs) + 1) * (n + 16), (), SCIENCE_BYTES)
    if isinstance(values, da.Array):
        # Its first features are fingerprinted, and checked unless they are marked.
        first = values.nbytes * values.chunks[1][0] // n_features * (1 if "fitted" in samples.coords else 2)
        steps.append(Step("Checking for leaks", block, 1, bytes_read=first))
    size = METADATA_BYTES + 220 * n + 8 * n_features * (len(set(labels.tolist())) + 6) + 2**12 * len(jobs)
    notes = ("The model's size and the tasks' memory are those of a linear classifier.",)
    return Cost(steps, size, () if estimator.estimator is None else notes, SCIENCE_BYTES)
