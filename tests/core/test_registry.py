import pickle

import cloudpickle
import pytest

import dhyper
from dhyper.core import registry
from dhyper.core.registry import estimator_class, methods


@pytest.fixture(autouse=True)
def forgetting(monkeypatch):
    methods()
    monkeypatch.setattr(registry, "_BY_CLASS_NAME", dict(registry._BY_CLASS_NAME))
    monkeypatch.setattr(registry, "_BY_METHOD", dict(registry._BY_METHOD))


def test_a_subclass_is_found_by_its_name_and_its_method():
    class Mine(dhyper.RegularizedHyperalignment, method="mine"):
        citation = "my alignment (Doe, 2020)"

    pickle.loads(cloudpickle.dumps(Mine))
    assert estimator_class("Mine") is methods()["mine"] is Mine
    assert methods()["regularized"] is dhyper.RegularizedHyperalignment


def test_a_subclass_replaces_no_built_in_one():
    class SharedResponseModel(dhyper.RegularizedHyperalignment, method="srm"):
        pass

    assert estimator_class("SharedResponseModel") is methods()["srm"] is dhyper.SharedResponseModel


@pytest.mark.parametrize("name", ["Unknown", "_Hidden", "simulate", "InputError", "os:system"])
def test_other_names_are_refused(name):
    class _Hidden(dhyper.RegularizedHyperalignment):
        pass

    with pytest.raises(dhyper.StoreError, match="import its module first"):
        estimator_class(name)
