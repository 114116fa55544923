"""The examples in docs/applications.md run, and give the results that the page describes."""

import re
from pathlib import Path

import pytest


def run_example(heading):
    page = (Path(__file__).parents[1] / "docs" / "applications.md").read_text("utf-8")
    exec(re.search(rf"## {heading}.*?```python\n(.*?)```", page, re.DOTALL)[1], variables := {})
    return variables


def test_pricing_example_predicts_the_total():
    variables = run_example("Pricing")
    assert variables["expected_claims"].sum() == pytest.approx(variables["claims"].sum(), rel=0.02)


def test_interval_example_widens_with_noise_and_distance():
    variables = run_example("Prediction intervals")
    quiet, noisy, distant = variables["upper"] - variables["lower"]
    assert quiet < noisy < distant


def test_outlier_example_labels_both_rows():
    assert run_example("Outliers")["labels"].tolist() == [1, -1]


def test_text_example_labels_both_tickets():
    assert run_example("Text")["labels"].tolist() == ["billing", "delivery"]


def test_forecasting_example_estimates_the_noise_of_new_days():
    assert run_example("Forecasting")["expected_rmse"] == pytest.approx((3**2 + 4**2) ** 0.5, rel=0.25)


def test_several_targets_example_predicts_both():
    assert run_example("Several targets")["predictions"][0] == pytest.approx([0.8415, 2000], rel=0.01)
