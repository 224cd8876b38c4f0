import subprocess
import sys

import pytest

import dhyper

HEAVY = {
    "cupy",
    "dask",
    "distributed",
    "matplotlib",
    "nibabel",
    "numpy",
    "pandas",
    "scipy",
    "sklearn",
    "torch",
    "xarray",
    "zarr",
}


def loaded_by(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    done = subprocess.run([sys.executable, "-c", report + code], capture_output=True, text=True, check=True)
    return set(done.stderr.split())


def test_import_loads_nothing_heavy():
    loaded = loaded_by("import dhyper; dir(dhyper)")
    assert "dhyper" in loaded
    assert not loaded & HEAVY


@pytest.mark.parametrize("arguments", [["--help"], ["align", "--help"], ["demo", "--help"]])
def test_help_loads_nothing_heavy(arguments):
    loaded = loaded_by(f"from dhyper.cli.main import main; main({arguments})")
    assert "click" in loaded
    assert not loaded & HEAVY


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module in (dhyper, dhyper.metrics) for name in module.__all__]
)
def test_public_name_resolves_and_is_documented(module, name):
    assert getattr(module, name).__doc__


def test_unknown_name():
    with pytest.raises(AttributeError, match="hyperalign"):
        _ = dhyper.hyperalign
