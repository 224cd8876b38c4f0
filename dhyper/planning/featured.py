"""What a feature map adds to the cost of a fit."""

import copy
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from dhyper.align import feature_maps
from dhyper.align.summarised import Source
from dhyper.core import features
from dhyper.core.blocks import fetch
from dhyper.core.decompose import block_bytes
from dhyper.core.subjects import Subjects
from dhyper.planning.costs import Step
from dhyper.store.schema import PADDING
from dhyper.store.study import block_width


def without_reading(estimator: Any) -> Any:
    """A copy that learns how many features there are from random rows, and not from the data."""
    twin = copy.copy(estimator)
    twin._source = partial(_stand_in, estimator.feature_map)
    return twin


def _stand_in(feature_map: Any, subjects: Subjects) -> Source:
    index, (n_subjects, n_times) = int(subjects.n_voxels.argmax()), subjects.has_time.shape
    subject, inputs = subjects.ids[index], fetch(subjects.coords["voxel_id"].data[index]) != PADDING
    own, unfitted = feature_maps.of_subject(feature_map, subject)
    n_rows = max(features.n_sampled(subjects, index, fitting=True) if unfitted else min(4, n_times), 2)
    rows = np.random.default_rng(0).uniform(0.1, 1, (n_rows, inputs.sum()))
    found = feature_maps.prepare(subject, own, unfitted, (rows, np.full(inputs.size, 0.5), inputs))
    lazy = da.empty((n_times, found.n_features), chunks=(-1, block_width(n_times, found.n_features)))
    made = features.feature_subjects(subjects, dict.fromkeys(subjects.ids, lazy), surveyed=False)
    state = found.state.size * 4 // 3  # stored as int16, and compressed
    each = found.means.nbytes + found.n_features + state + found.fingerprint.nbytes
    return Source(made, {"own": (("subject", "byte"), np.broadcast_to(np.uint8(0), (n_subjects, each)))})


def with_features(steps: list[Step], subjects: Subjects, made: Subjects, reads: np.ndarray) -> list[Step]:
    """Features are made of whole rows, so a subject's voxels and its features wait between tasks."""
    (n_subjects, n_times), n_voxels = subjects.has_time.shape, subjects.coords.sizes["voxel"]
    voxels, own = 4 * n_times * n_voxels, 8 * n_times * made.coords.sizes["voxel"]
    sample = 8 * min(features.SAMPLE_CELLS, n_voxels * n_times)
    making = 5 * min(features.BLOCK_BYTES, max(2 * voxels, own))
    total, kept = round(reads.sum()), n_subjects * own <= features.KEPT_BYTES
    held = 2 * voxels + 2 * own + n_subjects * own * kept
    found = [
        Step("Preparing the feature maps", 3 * sample + block_bytes(n_times), n_subjects, 0, 1, total),
        Step("Making the features", making, n_subjects * -(-own // features.BLOCK_BYTES), held, 1, total),
    ]
    for step in steps:
        if kept:
            step = step._replace(passes=0, bytes_read=0, held_bytes=step.held_bytes + n_subjects * own)
        elif step.passes:
            step = step._replace(task_bytes=max(step.task_bytes, making), held_bytes=step.held_bytes + held)
        found.append(step)
    return found
