"""The report is parsed as a browser would parse it."""

import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR, load
from streamsvm.diagnostics import evaluate, write_report

MARKUP = "<script>$\\x$年</td>"


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)

    def get_value(self, name, column=1, section=None):
        return self.texts[self.texts.index(name, self.texts.index(section) if section else 0) + column]

    def parse_plots(self):
        assert all(link.startswith("data:image/svg+xml;base64,") for link in self.links)
        return [ElementTree.fromstring(base64.b64decode(link.partition(",")[2])) for link in self.links]


@pytest.mark.filterwarnings("error")
def test_report_escapes_user_strings(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({MARKUP: rng.normal(size=600), "bell\a": rng.choice([MARKUP, "b"], 600)})
    y = pd.Series(np.where(np.sin(3 * X[MARKUP]) + rng.normal(0, 0.3, 600) > 0, MARKUP, "0"), name=MARKUP)
    model = StreamSVC(region_size=100, class_weight={MARKUP: 2}).fit(X, y)
    write_report(model, tmp_path / "report.html", X, y, by="bell\a")
    page = ReportParser(tmp_path / "report.html")
    assert "script" not in page.tags
    assert page.get_value("target") == MARKUP
    assert page.texts.count(MARKUP) == 2  # the target and a subgroup
    assert float(page.get_value("accuracy")) == pytest.approx(model.score(X, y), abs=1e-4)
    assert len(page.parse_plots()) == 8
    assert MARKUP in [text for plot in page.parse_plots() for text in plot.itertext()]
    assert [path.name for path in tmp_path.iterdir()] == ["report.html"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("X", "with_rows", "plot_count"), [([["a"], ["b"], ["a"]], False, 2), ([[1, np.nan], [1, np.nan]], True, 5)]
)
def test_report_of_degenerate_model(tmp_path, X, with_rows, plot_count):
    y = np.ones(len(X))
    write_report(StreamSVR().fit(X, y), tmp_path / "report.html", *[X, y] * with_rows)
    assert len(ReportParser(tmp_path / "report.html").parse_plots()) == plot_count


def test_non_html_output_path_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"ends in \.html"):
        write_report(StreamSVR(), tmp_path / "test.csv")


def test_report_of_model_without_regions(tmp_path):
    """The regions see no feature that has a monotonic constraint, so here they have nothing to fit."""
    X = np.random.default_rng(0).normal(size=(500, 2))
    model = StreamSVR(monotonic_cst=[1, 1]).fit(X, y := 5.0 * (X[:, 0] > 0) + X[:, 1])
    write_report(model, tmp_path / "report.html", X, y)
    page = ReportParser(tmp_path / "report.html")
    assert "trees" in page.get_value("base_model")
    assert float(page.get_value("the base model")) == pytest.approx(1)
    assert "hold no SVM and no robustness bound applies" in "".join(page.texts)
    assert "base model alone" not in page.texts
    assert model.regions_["base_model_only"].all()


def test_report_shows_what_each_part_contributes(tmp_path):
    """Only the base model sees the third feature, and its trees cannot follow the oscillation as the regions do."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (1000, 3))
    y = rng.poisson(50 * np.exp(np.sin(6 * X[:, 0] + 6 * X[:, 1]) + X[:, 2]))
    model = StreamSVR("poisson", monotonic_cst={2: 1}).fit(X[:500], y[:500])
    write_report(model, tmp_path / "report.html", X[500:], y[500:])
    page, predictor = ReportParser(tmp_path / "report.html"), model._fitted_predictor
    base_scores = predictor.compute_base_scores(X[500:], predictor.model.base_model)[0]
    predictions = model.predict(X[500:]), np.exp(base_scores) / predictor.model.target_scales.factors
    expected = [metrics.mean_poisson_deviance(y[500:], predicted) for predicted in predictions]
    assert [float(page.get_value("deviance", column)) for column in (1, 2)] == pytest.approx(expected, rel=1e-4)
    assert expected[0] < expected[1] < float(page.get_value("constant_deviance"))
    assert float(page.get_value("gini")) > float(page.get_value("gini", 2)) > 0
    fractions = [float(page.get_value(part)) for part in ("the base model", "the regions' SVMs")]
    assert min(fractions) > 0 and sum(fractions) == pytest.approx(1, abs=1e-4)


@pytest.mark.filterwarnings("error")
def test_report_of_multi_output_model(tmp_path, monkeypatch):
    monkeypatch.setattr("streamsvm.diagnostics.report._MAX_PLOTTED_TARGETS", 1)
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=300), "kind": rng.choice(["p", "q"], 300)})
    y = pd.DataFrame({MARKUP: np.sin(X["a"]), "second": 40 * X["a"] ** 2}) + rng.normal(0, 0.1, (300, 2))
    model = StreamSVR().fit(X, y)
    write_report(model, tmp_path / "report.html", X, y, by="kind")
    page = ReportParser(tmp_path / "report.html")
    assert "script" not in page.tags
    for index, name in enumerate(y):
        expected = metrics.root_mean_squared_error(y[name], model.predict(X)[:, index])
        assert float(page.get_value("rmse", section=name)) == pytest.approx(expected, rel=1e-4)
        is_covered = y[name].between(*model.predict_interval(X)[:, index].T)
        assert float(page.get_value("interval_coverage_0.9", section=name)) == pytest.approx(is_covered.mean(), 1e-4)
    assert page.texts.count("Error by kind") == 2
    labels = [text for plot in page.parse_plots() for text in plot.itertext()]
    assert f"actual {MARKUP}" in labels and "actual second" not in labels


@pytest.mark.parametrize("name", ["format-1/classes", "format-2/values"])
def test_report_of_released_format(tmp_path, name):
    path = Path(__file__).parents[1] / "model" / "saved" / f"{name}.model"
    model, X = load(path), np.load(path.with_name("expected.npz"))["queries"]
    y = np.roll(model.predict(X).reshape(len(X), -1)[:, 0], 1)
    write_report(model, tmp_path / "report.html", X, y)
    page, score_name = ReportParser(tmp_path / "report.html"), "accuracy" if isinstance(model, StreamSVC) else "r2"
    assert float(page.get_value(score_name)) == pytest.approx(model.score(X, y), rel=1e-4)
    assert (
        evaluate(model, X, y).region_errors.weights.tolist()
        == np.bincount(model.apply(X), minlength=len(model.regions_)).tolist()
    )
    assert "base model alone" not in page.texts  # these formats store no base model that could predict alone


def test_report_of_one_class_model_takes_no_labelled_rows(tmp_path):
    X = np.random.default_rng(0).normal(size=(100, 2))
    model = StreamOneClassSVM(n_jobs=1).fit(X)
    write_report(model, tmp_path / "report.html")
    assert ReportParser(tmp_path / "report.html").get_value("estimator") == "StreamOneClassSVM"
    with pytest.raises(ValueError, match="no target to evaluate"):
        write_report(model, tmp_path / "report.html", X, np.ones(100))
