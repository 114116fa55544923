"""The examples in docs/applications.md and docs/migration.md run, and give the results that the pages describe."""

import numpy as np
import pytest
from doc_pages import extract_code_blocks, read_sections


def run_example(heading, page="applications.md"):
    ((_, code),) = extract_code_blocks(read_sections(page)[heading])
    exec(code, variables := {})
    return variables


def test_pricing_example_is_monotonic_and_predicts_the_total():
    variables = run_example("Pricing: counts and costs")
    rates, metrics = variables["rates"], variables["metrics"]
    assert variables["expected_claims"].sum() == pytest.approx(variables["policies"]["claims"].sum(), rel=0.05)
    assert np.diff(rates).min() >= 0
    assert rates[-1] > 1.5 * rates[0]
    assert metrics["deviance"] < metrics["constant_deviance"]
    assert metrics["gini"] > 0.15


def test_negative_weight_example_estimates_the_net_density_ratio():
    """Without the negative events, the log ratios would be −1.12, −0.29 and 0.36."""
    assert run_example("Negative event weights")["log_ratios"] == pytest.approx([-1, 0, 1], abs=0.3)


def test_surrogate_example_finds_the_minimum():
    variables = run_example("Surrogates")
    model, result, (near_deviation, far_deviation) = variables["model"], variables["result"], variables["deviations"]
    assert result.x == pytest.approx([0.5, -0.3], abs=0.01)
    assert result.fun == pytest.approx(-1, abs=0.001)
    assert model.predict_gradient([[-1.0, 1.0]])[0] == pytest.approx([-3, np.sin(1.3)], rel=0.01)
    assert far_deviation > 10 * near_deviation


def test_geometry_example_is_continuous():
    variables = run_example("Geometry: cycles and the sphere")
    for name, expected in ("date_line", 27.7), ("midnight", 20.0), ("pole", 0):
        first, second = variables[name]
        assert first == pytest.approx(second, abs=1e-4)
        assert first == pytest.approx(expected, abs=0.5)


def test_interval_example_widens_with_noise_and_distance():
    variables = run_example("Prediction intervals")
    low_noise_width, high_noise_width, distant_width = variables["upper"] - variables["lower"]
    assert low_noise_width < high_noise_width < distant_width


def test_forecasting_example_estimates_the_noise_of_new_days():
    variables, noise = run_example("Forecasting"), np.hypot(3, 4)
    assert variables["expected_rmse"] == pytest.approx(noise, rel=0.25)
    assert np.square(variables["forecast"] - variables["y"][variables["is_future"]]).mean() ** 0.5 < 1.3 * noise
    assert variables["model"].provenance_["n_rows"] == 24 * 63


def test_multi_output_example_predicts_both_targets():
    variables = run_example("Several targets")
    assert variables["predictions"][0] == pytest.approx([np.sin(1), 2000], rel=0.01)
    assert variables["bounds"].shape == (1, 2, 2)


def test_text_example_labels_both_tickets():
    assert run_example("Text and other sparse data")["labels"].tolist() == ["billing", "delivery"]


def test_outlier_example_flags_a_distant_value_and_an_unseen_category():
    assert run_example("Outliers")["labels"].tolist() == [1, -1, -1]


def test_migration_example_matches_kernel_ridge():
    variables = run_example("What `gamma` and `C` are relative to", "migration.md")
    assert np.ptp(variables["expected"]) > 1
    np.testing.assert_allclose(variables["actual"], variables["expected"], atol=0.01)
