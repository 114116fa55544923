"""The report is parsed as a browser would parse it."""

import base64
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR
from streamsvm.diagnostics import write_report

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

    def get_value(self, name):
        return self.texts[self.texts.index(name) + 1]

    def parse_plots(self):
        assert all(link.startswith("data:image/svg+xml;base64,") for link in self.links)
        return [ElementTree.fromstring(base64.b64decode(link.partition(",")[2])) for link in self.links]


@pytest.mark.filterwarnings("error")
def test_report_escapes_user_strings(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({MARKUP: rng.normal(size=600), "bell\a": rng.choice([MARKUP, "b"], 600)})
    y = pd.Series(np.where(X[MARKUP] + rng.normal(size=600) > 0, MARKUP, "0"), name=MARKUP)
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
    X = np.random.default_rng(0).normal(size=(1500, 3))
    model = StreamSVR(n_jobs=1).fit(X, 5.0 * (X[:, 0] > 0) + np.floor(X[:, 1]) % 2)
    fitted = model._fitted_predictor.model
    model._set_model(replace(fitted, combination=fitted.combination._replace(region_weight=0.0)))
    write_report(model, tmp_path / "report.html")
    page = ReportParser(tmp_path / "report.html")
    assert page.get_value("base_model").startswith(f"{len(fitted.base_model.roots):,} trees")
    assert float(page.get_value("base_model_share")) == pytest.approx(1)
    assert "hold no SVM" in "".join(page.texts)
    assert model.regions_["base_model_only"].all()


def test_report_of_one_class_model_takes_no_labelled_rows(tmp_path):
    X = np.random.default_rng(0).normal(size=(100, 2))
    model = StreamOneClassSVM(n_jobs=1).fit(X)
    write_report(model, tmp_path / "report.html")
    assert ReportParser(tmp_path / "report.html").get_value("estimator") == "StreamOneClassSVM"
    with pytest.raises(ValueError, match="no target to evaluate"):
        write_report(model, tmp_path / "report.html", X, np.ones(100))
