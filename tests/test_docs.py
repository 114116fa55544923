"""The examples in docs and docstrings run, and the reference lists every public name."""

import doctest
import glob
import importlib
import inspect
import re
import shlex
from pathlib import Path

import h5py
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from sklearn.metrics import auc

import streamsvm
from streamsvm import StreamSVC, StreamSVR, datasets, diagnostics, load
from streamsvm.cli import arguments, main

ROOT = Path(__file__).parents[1]


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    matplotlib.use("agg")
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("three_jobs")


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def run_code_blocks(jobs, markdown):
    """Run each block in this process, which saves starting Python, and return the last one's variables."""
    variables = {}
    for language, code in jobs.extract_code_blocks(markdown):
        if language == "python":
            exec(code, variables := {})
            continue
        for line in code.replace("\\\n", "").removeprefix("set -e\n").splitlines():
            program, *command_arguments = shlex.split(line)
            assert program == "streamsvm"
            assert (
                main(
                    [
                        expanded
                        for argument in command_arguments
                        for expanded in sorted(glob.glob(argument)) or [argument]
                    ]
                )
                == 0
            )
    return variables


def run_job(jobs, name, scale):
    jobs.JOBS[name].write_data(Path(), scale)
    run_code_blocks(jobs, jobs.read_sections(jobs.GUIDE)[jobs.JOBS[name].heading])


def test_imputation_job(jobs):
    run_job(jobs, "impute", 0.0005)
    imputed = pd.read_parquet("imputed.parquet")
    assert imputed["id"].equals(pd.read_parquet("survey.parquet")["id"])
    assert imputed["income"].isna().any()
    answered = imputed.dropna()
    assert 0.8 < answered["income"].between(answered["prediction_0.05"], answered["prediction_0.95"]).mean() < 1
    assert imputed["prediction_0.5"].notna().all()


def test_classification_job(jobs):
    run_job(jobs, "classify", 0.002)
    curve = pd.read_csv("roc.csv")
    assert auc(curve["fpr"], curve["tpr"]) > 0.7
    assert len(pd.read_parquet("scores.parquet")) == 6000
    assert "ROC curve" in Path("events.html").read_text("utf-8")


def test_serving_job(jobs):
    run_job(jobs, "serve", 0.002)
    with h5py.File("predicted.h5") as predicted, h5py.File("everything.h5") as everything:
        np.testing.assert_array_equal(predicted["prediction"][-9:], load("model.h5").predict(everything["X"][-9:]))


def test_remaining_guide_examples(jobs):
    headings = {job.heading for job in jobs.JOBS.values()}
    remaining_text = "".join(
        text for heading, text in jobs.read_sections(jobs.GUIDE).items() if heading not in headings
    )
    assert run_code_blocks(jobs, remaining_text)["search"].best_score_ > 0.85
    assert sorted(glob.glob("*")) == ["regions.png", "report.html"]


def test_cli_examples(jobs):
    jobs.JOBS["impute"].write_data(Path(), 0.0001)
    run_code_blocks(jobs, read_page("cli.md"))
    assert load("age.h5").predict([[40, 700]]).shape == (1, 2)


def test_every_data_option_is_documented():
    assert [
        o.name for o in arguments.SOURCE_OPTIONS if f"`--{o.name.replace('_', '-')}`" not in read_page("cli.md")
    ] == []


@pytest.mark.parametrize("estimator_class", [StreamSVC, StreamSVR])
def test_reference_lists_every_public_name(estimator_class):
    model, text = estimator_class().fit(pd.DataFrame({"a": [0, 1]}), [0, 1]), read_page("reference.md")
    members = [name for name in dir(model) if not name.startswith(("_", "get_", "set_"))]
    functions = [*streamsvm.__all__, *diagnostics.__all__, *list_public_functions(datasets)]
    names = [*members, *functions, *model.regions_.dtype.names, *model.provenance_]
    assert [name for name in names if not name.startswith("_") and f"`{name}`" not in text] == []


def list_public_functions(module):
    functions = inspect.getmembers(module, inspect.isfunction)
    return {name: value for name, value in functions if name[0] != "_" and value.__module__ == module.__name__}


DOCUMENTED_FUNCTIONS = {
    name: function
    for module in (datasets, diagnostics.evaluation, diagnostics.plots, diagnostics.report)
    for name, function in list_public_functions(module).items()
    if module is datasets or name in diagnostics.__all__
}


@pytest.mark.parametrize("name", DOCUMENTED_FUNCTIONS)
def test_docstring_lists_parameters_and_example_runs(name, monkeypatch, tmp_path):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    function = DOCUMENTED_FUNCTIONS[name]
    docstring = inspect.getdoc(function)
    documented = ", ".join(re.findall(r"^(\w[\w, ]*) : ", docstring.partition("\nReturns\n")[0], re.M))
    assert documented.split(", ") == list(inspect.signature(function).parameters)
    results = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(docstring, {}, name, None, None))
    pyplot.close("all")
    assert results.attempted > 0
    assert results.failed == 0


@pytest.mark.parametrize("path", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_relative_links_resolve(path):
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", path.read_text("utf-8"))
    assert [link for link in links if not (path.parent / link).exists()] == []
