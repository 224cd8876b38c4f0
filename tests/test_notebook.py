"""What a notebook shows: progress, and models."""

import sys

import dask
import pytest
from aligners import planted, regularized

import dhyper


@pytest.mark.parametrize(
    ("notebook", "setting", "shown"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"progress": False}, False),
        (False, {"progress": True}, True),
    ],
)
def test_progress_shows_in_a_notebook_unless_set(notebook, setting, shown, monkeypatch, capsys, as_wide):
    monkeypatch.setattr("dhyper.core.progress._QUIET_SECONDS", 0)
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", None)
    with dask.config.set(dhyper=setting):
        regularized().fit(planted((20,) * 3))
    printed = capsys.readouterr().err
    assert ("Decomposing subjects" in printed, "Making the maps" in printed) == (shown, shown)
    assert "\n" not in printed  # each bar is wiped


def test_a_fitted_model_says_what_it_holds():
    study = dhyper.simulate(n_subjects=3, n_times=60, n_voxels=20, n_components=2)
    model = dhyper.RegularizedHyperalignment(n_components=2, ridge=0.5)
    assert repr(model) == "RegularizedHyperalignment(n_components=2, ridge=0.5)"
    shown = "<RegularizedHyperalignment(n_components=2, ridge=0.5): 3 subjects, 2 components, ridge 0.5>"
    assert repr(model.fit(study)) == model._repr_mimebundle_()["text/plain"] == shown
