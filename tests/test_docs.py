"""The examples in docs and docstrings run, and the reference lists every public name."""

import doctest
import glob
import inspect
import re
import shlex
from pathlib import Path

import h5py
import matplotlib
import numpy as np
import pandas as pd
import pytest
from doc_pages import ROOT, extract_code_blocks, read_page, read_sections
from guide_data import write_events, write_measurements, write_survey
from matplotlib import pyplot
from sklearn.metrics import auc

import streamsvm
from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR, datasets, diagnostics, load
from streamsvm.cli import arguments, main

JOB_HEADINGS = {
    "impute": "Impute income, with a band",
    "classify": "Classify in a batch job",
    "serve": "Predict many rows, and serve single ones",
}


@pytest.fixture(autouse=True)
def use_temporary_directory(monkeypatch, tmp_path):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)


def run_code_blocks(markdown):
    """Run each block in this process, which saves starting Python, and return the last one's variables."""
    variables = {}
    for language, code in extract_code_blocks(markdown):
        if language == "python":
            exec(code, variables := {})
            continue
        for line in code.replace("\\\n", "").removeprefix("set -e\n").splitlines():
            program, *patterns = shlex.split(line)
            assert program == "streamsvm"
            assert main([word for pattern in patterns for word in sorted(glob.glob(pattern)) or [pattern]]) == 0
    return variables


def run_job(name):
    run_code_blocks(read_sections("guide.md")[JOB_HEADINGS[name]])


def test_imputation_job():
    write_survey()
    run_job("impute")
    imputed = pd.read_parquet("imputed.parquet")
    assert imputed["id"].equals(pd.read_parquet("survey.parquet")["id"])
    assert imputed["income"].isna().any()
    labelled = imputed.dropna()
    assert 0.8 < labelled["income"].between(labelled["prediction_0.05"], labelled["prediction_0.95"]).mean() < 1
    assert imputed["prediction_0.5"].notna().all()


def test_classification_job():
    write_events()
    run_job("classify")
    curve = pd.read_csv("roc.csv")
    assert auc(curve["fpr"], curve["tpr"]) > 0.7
    assert len(pd.read_parquet("scores.parquet")) == 6000
    assert "ROC curve" in Path("events.html").read_text("utf-8")


def test_serving_job():
    write_measurements()
    run_job("serve")
    with h5py.File("predicted.h5") as predicted, h5py.File("everything.h5") as everything:
        np.testing.assert_array_equal(predicted["prediction"][-9:], load("model.h5").predict(everything["X"][-9:]))


def test_remaining_guide_examples():
    sections = read_sections("guide.md")
    remaining_text = "".join(text for heading, text in sections.items() if heading not in JOB_HEADINGS.values())
    assert run_code_blocks(remaining_text)["search"].best_score_ > 0.85
    assert sorted(glob.glob("*")) == ["regions.png", "report.html"]


def test_cli_examples():
    write_survey(1300)
    run_code_blocks(read_page("cli.md"))
    assert load("age.h5").predict([[40, 700]]).shape == (1, 2)


def test_every_data_option_is_documented():
    assert [
        o.name for o in arguments.SOURCE_OPTIONS if f"`--{o.name.replace('_', '-')}`" not in read_page("cli.md")
    ] == []


@pytest.mark.parametrize("estimator_class", [StreamSVC, StreamSVR, StreamOneClassSVM])
def test_reference_lists_every_public_name(estimator_class):
    model, text = estimator_class().fit(pd.DataFrame({"a": [0, 1]}), [0, 1]), read_page("reference.md")
    members = [name for name in dir(model) if not name.startswith(("_", "get_", "set_"))]
    functions = [*streamsvm.__all__, *diagnostics.__all__, *list_public_functions(datasets)]
    names = [*members, *functions, *model.regions_.dtype.names, *model.provenance_, *model.get_params()]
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
def test_docstring_lists_parameters_and_example_runs(name):
    function = DOCUMENTED_FUNCTIONS[name]
    docstring = inspect.getdoc(function)
    documented = ", ".join(re.findall(r"^(\w[\w, ]*) : ", docstring.partition("\nReturns\n")[0], re.M))
    assert documented.split(", ") == list(inspect.signature(function).parameters)
    results = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(docstring, {}, name, None, None))
    pyplot.close("all")
    assert results.attempted > 0
    assert results.failed == 0


def list_anchors(path):
    """Return the fragments that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.*)$", path.read_text("utf-8"), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name)
def test_relative_links_resolve(path):
    links = re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text("utf-8"))
    targets = [(path.parent / (name or path.name), anchor) for name, anchor in links]
    assert [target for target, _ in targets if not target.exists()] == []
    assert [(target.name, anchor) for target, anchor in targets if anchor and anchor not in list_anchors(target)] == []
