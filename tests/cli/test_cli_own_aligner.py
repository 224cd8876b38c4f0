"""An aligner that is one file: a user's own, or a new one in dhyper/align."""

import subprocess
import sys

import pytest
from command_line import refusal, succeed
from report_files import sections

import dhyper
from dhyper.cli.methods import make_estimators

SOURCE = """
from dhyper import RegularizedHyperalignment


class Tinted(RegularizedHyperalignment, method="tinted"):
    citation = "tinted hyperalignment (Doe, 2020)"

    def __init__(self, *, n_components=3, tint=None):
        super().__init__(n_components=n_components, ridge=1.0)
        self.tint = tint
"""
QUICK = ["--hold-out-runs=2", "--no-null"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    dhyper.simulate(folder / "study.zarr", n_subjects=3, n_times=80, n_voxels=30, n_components=3)
    (folder / "my_aligner.py").write_text(SOURCE)
    return folder


@pytest.fixture
def working_in(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))


def run(folder, *arguments, first=""):
    """The command in a process that has imported no aligner."""
    code = f"{first}\nfrom dhyper.cli.main import main; main()"
    command = [sys.executable, "-P", "-c", code, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_an_aligner_outside_the_package(folder, working_in):
    succeed("align", "study.zarr", "out", "--method=my_aligner:Tinted", "--set", "tint=0.5", *QUICK)
    assert dhyper.load_model("out/model.zarr").tint == 0.5
    methods = sections(folder / "out/report.html")["Methods"]
    assert "tinted hyperalignment (Doe, 2020; n_components = 3, tint = 0.5)" in methods
    transform = ["transform", "out/model.zarr", "study.zarr", "again.zarr"]
    assert "dhyper --import MODULE" in run(folder, *transform).stderr
    assert "Tinted" in run(folder, "--import=my_aligner", *transform).stdout


def test_a_file_in_the_package_is_found_with_no_other_edit(folder, tmp_path):
    (tmp_path / "tinted.py").write_text(SOURCE)
    first = f"import dhyper.align; dhyper.align.__path__.append({str(tmp_path)!r})"
    done = run(folder, "align", "study.zarr", "found", "--method=tinted", "--no-report", *QUICK, first=first)
    assert done.returncode == 0, done.stderr
    assert "Tinted(" in run(folder, "info", "found/model.zarr", first=first).stdout


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2", 2),
        ("1e-3", 0.001),
        ("false", False),
        ("None", None),
        ("4,3", (4, 3)),
        ("red", "red"),
        ("'2'", "2"),
    ],
)
def test_set_reads_python_values(working_in, monkeypatch, text, value):
    made = []

    def noting(*arguments):
        made.extend(make_estimators(*arguments).values())
        raise dhyper.InputError("Enough.")

    monkeypatch.setattr("dhyper.cli.align.make_estimators", noting)
    refusal("plan", "study.zarr", "--method=my_aligner:Tinted", f"--set=tint={text}", "--set=n_components=2")
    [estimator] = made
    assert (estimator.tint, type(estimator.tint), estimator.n_components) == (value, type(value), 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--set tint=1", "has no --set tint"),
        ("--set device=gpu --method deep", "has no --set device"),
        ("--set ridge", "not NAME=VALUE"),
        ("--set ridge=1 --ridge 2", "not both"),
        ("--set ridge=1 --epsilon 2", "one of them"),
        ("--method my_aligner:Tinted --ridge 1", "It takes --n-components, --set tint."),
        ("--method my_aligner:Missing", "no attribute 'Missing'"),
        ("--method dhyper:GLM", "not a subclass"),
    ],
)
def test_refusals(working_in, options, message):
    assert message in refusal("align", "study.zarr", "refused", *options.split())
