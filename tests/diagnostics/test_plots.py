"""Plot contents are read back from their axes."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import metrics

from streamsvm import StreamSVC, StreamSVR, diagnostics, open_source

INVALID_MATHTEXT = r"$\frac{a$"  # matplotlib raises if it reads this as mathtext


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {INVALID_MATHTEXT: rng.uniform(100, 106, 900), "kind": rng.choice(["a", "b"], 900), "b": rng.random(900)}
    )
    return X, (np.sin(X[INVALID_MATHTEXT]) + X["b"] + rng.normal(0, 0.05, 900)).rename(INVALID_MATHTEXT + "y")


@pytest.fixture(scope="module")
def regressor(data):
    return StreamSVR(region_size=200).fit(*data)


def test_line_plot_matches_predictions_and_region_boundaries(data, ax):
    X, y = data[0][[INVALID_MATHTEXT]], data[1]
    model = StreamSVR("pinball", quantile=[0.1, 0.5, 0.9], region_size=200).fit(X, y)
    diagnostics.plot_regions(model, X, y, ax=ax)
    x, fit = ax.lines[0].get_data()
    np.testing.assert_allclose(fit, model.predict(x[:, None])[:, 1], atol=1e-5)
    assert x[0] <= X.min().item() and X.max().item() <= x[-1]
    assert len(ax.collections[0].get_segments()) == len(model.regions_) - 1


def test_heatmap_matches_target_function(regressor, ax):
    mesh = diagnostics.plot_regions(regressor, ax=ax).collections[0]
    corners = mesh.get_coordinates()
    x, y = np.moveaxis(corners[1:, 1:] + corners[:-1, :-1], -1, 0) / 2
    assert (ax.get_xlabel(), ax.get_ylabel()) == (INVALID_MATHTEXT, "b")
    assert np.abs(mesh.get_array() - np.sin(x) - y).mean() < 0.05


@pytest.mark.parametrize("features", ["kind", "absent", [0, 0], [], 7])
def test_invalid_features_are_rejected(regressor, ax, features):
    with pytest.raises(ValueError, match="one or two numeric features"):
        diagnostics.plot_regions(regressor, features=features, ax=ax)


def test_importances_are_ranked(regressor, ax):
    diagnostics.plot_importances(regressor, ax=ax)
    assert [tick.get_text() for tick in ax.get_yticklabels()] == [INVALID_MATHTEXT, "b", "kind"]
    assert [bar.get_width() for bar in ax.patches] == regressor.feature_importances_[[0, 2, 1]].tolist()


def test_every_region_is_counted(regressor, ax):
    lines = {line.get_label(): line for line in diagnostics.plot_region_sizes(regressor, ax=ax).lines}
    assert lines["rows owned"].get_xdata()[1:].sum() == 900


def test_region_errors_come_from_a_file(data, regressor, ax, tmp_path):
    X, y = data
    X.assign(y=y).to_parquet(tmp_path / "test.parquet")
    diagnostics.plot_region_errors(regressor, open_source(tmp_path / "test.parquet"), ax=ax)
    expected = (y - regressor.predict(X)).abs().groupby(regressor.apply(X)).mean()
    np.testing.assert_allclose(ax.collections[0].get_offsets()[:, 1], expected)


def test_region_errors_need_held_out_rows(data, ax):
    model = StreamSVR("squared_error", scaling=None, kernel="rbf", C=1, gamma=1).fit(*data)
    with pytest.raises(ValueError, match="pass test rows"):
        diagnostics.plot_region_errors(model, ax=ax)


def test_predictions_are_paired_with_their_targets(data, regressor, ax):
    scatter_points = diagnostics.plot_predictions(regressor, *data, ax=ax).collections[0].get_offsets()
    assert set(map(tuple, scatter_points.tolist())) == set(zip(regressor.predict(data[0]), data[1], strict=True))


def test_plots_select_a_target(data):
    X, y = data[0][[INVALID_MATHTEXT]][:200], pd.DataFrame({"first": data[1], "second": -100 * data[1]})[:200]
    model, axes = StreamSVR().fit(X, y), Figure().subplots(3)
    x, fit = diagnostics.plot_regions(model, X, y, target="second", ax=axes[0]).lines[0].get_data()
    np.testing.assert_allclose(fit, model.predict(x[:, None])[:, 1])
    points = diagnostics.plot_predictions(model, X, y, target="second", ax=axes[1]).collections[0].get_offsets()
    assert set(map(tuple, points.tolist())) == set(zip(model.predict(X)[:, 1], y["second"], strict=True))
    assert [ax.get_ylabel() for ax in axes[:2]] == ["second", "actual second"]
    with pytest.raises(ValueError, match="got 'third'"):
        diagnostics.plot_region_errors(model, X, y, target="third", ax=axes[2])


def test_roc(data, regressor, ax):
    X, y = data[0], data[1] + np.random.default_rng(1).normal(size=900) > 0.5
    model = StreamSVC().fit(X, y)
    fpr, tpr = diagnostics.plot_roc(model, X, y, ax=ax).lines[0].get_data()
    assert metrics.auc(fpr, tpr) == pytest.approx(metrics.roc_auc_score(y, model.decision_function(X)), abs=1e-3)
    with pytest.raises(ValueError, match="needs a classifier"):
        diagnostics.plot_roc(regressor, *data, ax=ax)


@pytest.mark.parametrize("n_classes", [2, 3])
def test_user_strings_are_not_parsed_as_mathtext(data, n_classes):
    X, y = (
        data[0],
        np.array([f"{INVALID_MATHTEXT}{k}" for k in range(n_classes)])[pd.qcut(data[1], n_classes, labels=False)],
    )
    model, figure = StreamSVC().fit(X, y), Figure(dpi=30)
    axes = iter(figure.subplots(2, 3).ravel())
    for plot in diagnostics.plot_roc, diagnostics.plot_calibration, diagnostics.plot_regions:
        plot(model, X, y, ax=next(axes))
    diagnostics.plot_regions(model, features=INVALID_MATHTEXT, ax=next(axes))
    diagnostics.plot_importances(model, ax=next(axes))
    confusion = diagnostics.plot_predictions(model, X, y, ax=next(axes))
    figure.draw_without_rendering()
    assert confusion.get_yticklabels()[1].get_text() == f"{INVALID_MATHTEXT}1"


def test_matplotlib_is_needed_only_to_draw():
    script = """
import sys
sys.modules["matplotlib"] = sys.modules["jinja2"] = None
import streamsvm
streamsvm.diagnostics.plot_importances(streamsvm.StreamSVR())
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert re.search(r'Plotting \w+ matplotlib\. .*pip install ".*\[plot\]"\n\Z', error)
