"""The graphs of intersubject correlation."""

from collections.abc import Iterator
from contextlib import nullcontext

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.tasks import batches, compute
from dhyper.metrics.features import positions
from dhyper.metrics.panel import Panel, as_one_step
from dhyper.metrics.scores import feature_correlations

_STEP = "Correlating subjects"


def mean_correlations(panel: Panel) -> list[xr.DataArray]:
    """For each part, each subject's mean over features, with `n_rows` and `n_features`; NaN if it has none."""
    shape = len(panel.subjects), len(panel.parts)
    sums, counts = np.zeros(shape), np.zeros(shape, int)
    for found in _by_span(panel):
        sums += np.nansum(found, axis=2)
        counts += np.isfinite(found).sum(axis=2)
    means, paired = sums / np.where(counts, counts, np.nan), panel.present & (panel.n_present > 1)
    results = []
    for number, part in enumerate(panel.parts):
        coordinates = {
            "subject": np.array(panel.subjects, object),
            "n_rows": ("subject", paired[:, part].sum(axis=1)),
            "n_features": ("subject", counts[:, number]),
        }
        results.append(xr.DataArray(means[:, number], coordinates, "subject", "isc"))
    return results


def all_correlations(panel: Panel) -> xr.DataArray:
    """(subject, feature), each subject's in the order of its own columns."""
    found = np.concatenate([span[:, 0].astype(np.float32) for span in _by_span(panel)], axis=1)
    scored = np.concatenate([span.ids for span in panel.spans])
    columns = (positions(scored, ids) for ids in panel.features.of_subjects())
    values = np.array([np.where(at >= 0, row[at], np.nan) for row, at in zip(found, columns, strict=True)])
    subjects = np.array(panel.subjects, object)
    if (data := panel.labelled) is None:
        return xr.DataArray(values, {"subject": subjects}, ("subject", "feature"), "isc")
    kept = {name: each.variable for name, each in data.coords.items() if "time" not in each.dims}
    return xr.DataArray(values, kept | {"subject": subjects}, ("subject", data.dims[2]), "isc")


def _by_span(panel: Panel) -> Iterator[np.ndarray]:
    """(subject, part, feature) for each span. A graph takes few spans, so that their totals fit the workers."""
    n = len(panel.subjects)
    rounds = batches(panel.spans, -(-4 * panel.n_threads // max(n, 4)))
    for done, spans in enumerate(rounds):
        results = []
        for span in spans:
            reader = panel.reader(span)
            pairs = (reader.beside_total(s, part) for s in range(n) for part in panel.parts)
            results += [delayed(feature_correlations)(*pair) for pair in pairs]
        with as_one_step(_STEP, done, len(rounds)) if len(rounds) > 1 else nullcontext():
            found = compute(results, _STEP)
        yield from map(np.array, batches(batches(found, len(panel.parts)), n))
