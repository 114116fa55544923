"""The `streamsvm` command returns the same results as the Python API."""

import inspect
import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR, load, open_source
from streamsvm.cli import arguments, main
from streamsvm.datasets import write_thesis_data
from streamsvm.serving import methods


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(600), "age": rng.integers(18, 80, 600), "job": rng.choice(["a", "b"], 600)})
    frame["pay"] = (frame["age"] / 10 + (frame["job"] == "a") + rng.normal(size=600)).round(3)
    return frame.assign(rich=np.where(frame["pay"] > 5, "yes", "no"))


@pytest.fixture(scope="module")
def classifier(table):
    return StreamSVC(region_size=300).fit(table[["age", "job"]], table["rich"])


@pytest.fixture(scope="module")
def policies():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"bonus": rng.integers(50, 150, 500), "years": rng.uniform(0.1, 2, 500).round(2)})
    frame["claims"] = rng.poisson(frame["years"] * frame["bonus"] / 30)
    frame.loc[[3, 450], "years"] = 0
    return frame


@pytest.fixture
def run_cli(table, classifier, tmp_path, monkeypatch, capsys):
    """Return a function from a command line to (exit code, stdout, stderr), run next to data.csv and model.h5."""
    monkeypatch.chdir(tmp_path)
    table.to_csv("data.csv", index=False)
    classifier.save("model.h5")

    def run_cli(command_line):
        try:
            exit_code = main(shlex.split(command_line))
        except SystemExit as exit_error:
            exit_code = exit_error.code
        return exit_code, *capsys.readouterr()

    return run_cli


def test_every_parameter_has_an_option():
    options = {
        option.name for option in arguments.MODEL_OPTIONS + arguments.RESOURCE_OPTIONS + arguments.TRAINING_OPTIONS
    }
    assert options | {"verbose"} == {
        *StreamSVC().get_params(),
        *StreamSVR().get_params(),
        *StreamOneClassSVM().get_params(),
    }
    options = {option.name for option in arguments.SOURCE_OPTIONS}
    assert options | {"path", "header"} == set(inspect.signature(open_source).parameters)
    assert set(arguments.METHODS) == {
        *methods.CLASSIFIER_METHODS,
        *methods.REGRESSOR_METHODS,
        *methods.ONE_CLASS_METHODS,
    }


@pytest.mark.parametrize("command", ["", "fit", "update", "predict", "evaluate", "inspect", "report"])
def test_help(run_cli, command):
    exit_code, stdout, _ = run_cli(f"{command} --help")
    assert exit_code == 0
    assert stdout.startswith(f"usage: streamsvm {command}")


def test_fit_forwards_options(run_cli, table):
    exit_code, stdout, stderr = run_cli(
        "fit data.csv --regress -o model.h5 --y pay --exclude id rich --loss pinball --quantile .1 .9 --C 2 "
        """--kernel rbf matern12 --scaling standard --regions "[{'age': (None, 50)}, {'age': (40, None)}]" """
        "--test-size 0.25 --split-seed 3 --groups age --memory-budget 2GB"
    )
    boxes = [{"age": (None, 50)}, {"age": (40, None)}]
    expected = StreamSVR("pinball", quantile=[0.1, 0.9], C=2, kernel=["rbf", "matern12"], scaling="standard")
    train, test = open_source("data.csv", y="pay", exclude=["id", "rich"]).split(0.25, 3, "age")
    expected.set_params(regions=boxes).fit(train, groups="age")
    assert (exit_code, stdout) == (0, "")
    assert "Training: 100%" in stderr
    assert "\r" not in stderr
    np.testing.assert_array_equal(load("model.h5").predict(table), expected.predict(table))
    _, stdout, _ = run_cli("evaluate model.h5 data.csv --y pay --test-size 0.25 --split-seed 3 --groups age --json")
    assert json.loads(stdout)["r2"] == pytest.approx(expected.score(test))


def test_headerless_files(run_cli, table):
    for part in 0, 1:
        table[["rich", "age", "job"]][part::2].to_csv(f"part-{part}.csv.gz", index=False, header=False, sep="\t")
    data_arguments = r"'part-*.csv.gz' --no-header --delimiter '\t' --y 0 -q"
    assert run_cli(f"""fit {data_arguments} --classify --class-weight "{{'yes': 2}}" -o new.h5""") == (0, "", "")
    assert run_cli(f"predict new.h5 {data_arguments} --method decision_function --keep 0 -o out.csv") == (0, "", "")
    written, rows = pd.read_csv("out.csv"), pd.concat([table[::2], table[1::2]])
    assert written.iloc[:, 0].tolist() == rows["rich"].tolist()
    np.testing.assert_allclose(written["prediction"], load("new.h5").decision_function(rows[["age", "job"]]))


def test_exposure_in_every_command(run_cli, policies):
    policies[:400].to_csv("first.csv", index=False)
    policies[400:].to_parquet("later.parquet")
    policies[["bonus"]].to_csv("quotes.csv", index=False)
    insured = policies[policies["years"] > 0]
    first, later = (
        (rows[["bonus"]], rows["claims"] / rows["years"], rows["years"])
        for rows in (insured.loc[:399], insured.loc[400:])
    )
    expected = StreamSVR("poisson", monotonic_cst=[1], work_dir="expected").fit(*first)
    options = "--work-dir run -o rate.h5 -q"
    assert run_cli(
        f"fit first.csv --regress --loss poisson --y claims --exposure years --monotonic-cst 1 {options}"
    ) == (0, "", "")
    assert run_cli("predict rate.h5 quotes.csv -o rates.csv -q") == (0, "", "")
    rates = pd.read_csv("rates.csv")["prediction"]
    np.testing.assert_allclose(rates, policies["bonus"] / 30, rtol=0.3)
    assert np.diff(rates[np.argsort(policies["bonus"])]).min() >= 0
    assert insured["years"].loc[:399] @ rates[first[0].index] == pytest.approx(
        insured["claims"].loc[:399].sum(), rel=0.02
    )
    np.testing.assert_allclose(rates, expected.predict(policies[["bonus"]]), rtol=0.1)  # the folds differ

    deviance = metrics.mean_poisson_deviance(later[1], rates[later[0].index], sample_weight=later[2])
    policies[400:].rename(columns={"years": "duration"}).to_csv("renamed.csv", index=False)
    for data_arguments in "later.parquet", "later.parquet --exposure years", "renamed.csv --exposure duration":
        printed = json.loads(run_cli(f"evaluate rate.h5 {data_arguments} --json")[1])
        assert (printed["rows"], printed["deviance"]) == (99, pytest.approx(deviance))
    assert "lacks the exposure column of training, 'years'" in run_cli("evaluate rate.h5 renamed.csv")[2]
    assert load("rate.h5").score(*later) == pytest.approx(printed["r2"])  # an array holds rates
    assert run_cli("report rate.h5 later.parquet --by bonus -o page.html -q") == (0, "", "")
    assert f"deviance</th><td>{deviance:.5g}<" in Path("page.html").read_text()

    assert run_cli(f"update rate.h5 later.parquet {options}") == (0, "", "")
    updated = load("rate.h5")
    assert updated.provenance_["n_rows"] == len(insured)
    assert insured["years"] @ updated.predict(insured) == pytest.approx(insured["claims"].sum(), rel=0.02)
    assert updated.score("later.parquet") == pytest.approx(updated.score(*later))


def test_exposure_equals_a_rate_column_with_weights(run_cli, policies):
    rows = policies[policies["years"] > 0].assign(weight=lambda rows: 1 + rows.index % 2)
    rows.to_csv("counts.csv", index=False, header=False)
    rates = rows[["bonus"]].assign(rate=rows["claims"] / rows["years"], weight=rows["years"] * rows["weight"])
    rates.to_parquet("rates.parquet")
    options = "--regress --loss tweedie --effort fast -q"
    assert run_cli(f"fit counts.csv --no-header --y 2 --exposure 1 --sample-weight 3 {options} -o counts.h5")[0] == 0
    assert run_cli(f"fit rates.parquet --y rate --sample-weight weight {options} -o rates.h5")[0] == 0
    assert (
        run_cli("evaluate counts.h5 counts.csv --no-header --json")[1]
        == run_cli("evaluate rates.h5 rates.parquet --json")[1]
        != ""
    )
    np.testing.assert_array_equal(open_source(rows, y="claims", exposure="years").read_y(), rates["rate"])


@pytest.mark.parametrize("value", [-0.5, np.nan, np.inf])
def test_invalid_exposure_is_located(run_cli, policies, value):
    policies.assign(years=policies["years"].mask(policies.index == 7, value)).to_parquet("bad.parquet")
    exit_code, _, stderr = run_cli("fit bad.parquet --regress --y claims --exposure years -o new.h5 -q")
    assert exit_code == 1
    assert "the exposure or its sample_weight is negative, missing or infinite in row 7" in stderr


def test_predict_writes_several_methods(run_cli, table, classifier):
    regressor = StreamSVR().fit(table[["age", "id"]][:200], table["pay"][:200])
    regressor.save("pay.h5")
    options = "--method predict predict_std --method predict_gradient --keep id -o out.csv -q"
    assert run_cli(f"predict pay.h5 data.csv {options}") == (0, "", "")
    written = pd.read_csv("out.csv")
    assert list(written) == ["id", "predict", "predict_std", "predict_gradient_age", "predict_gradient_id"]
    expected = [table["id"], *regressor.predict(table, return_std=True), regressor.predict_gradient(table)]
    np.testing.assert_allclose(written, np.column_stack(expected))
    assert run_cli("predict model.h5 data.csv --method predict predict_log_proba -o out.parquet -q") == (0, "", "")
    written = pd.read_parquet("out.parquet")
    assert written["predict"].tolist() == classifier.predict(table).tolist()
    np.testing.assert_allclose(np.exp(written["predict_log_proba_yes"]), classifier.predict_proba(table)[:, 1])


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        (
            "--kernel poly --degree 2 --coef0 0.5 --coordinates none",
            {"kernel": "poly", "degree": 2, "coef0": 0.5, "coordinates": None},
        ),
        ("--monotonic-cst -1 0 0 1", {"monotonic_cst": [-1, 0, 0, 1]}),
        (
            """--coordinates lon lat --periodic-features "{'hour': 24}" --monotonic-cst "{'size': 1}" """,
            {"coordinates": ["lon", "lat"], "periodic_features": {"hour": 24}, "monotonic_cst": {"size": 1}},
        ),
    ],
)
def test_fit_forwards_feature_and_kernel_options(run_cli, options, parameters):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform([-180, -90, 0, 0], [180, 90, 24, 1], (150, 4)), columns=["lon", "lat", "hour", "size"])
    y = np.cos(np.radians(X["lon"])) + np.sin(X["hour"] * np.pi / 12) + X["size"]
    X.assign(y=y).to_parquet("field.parquet")
    assert run_cli(f"fit field.parquet --regress --effort fast {options} -o new.h5 -q") == (0, "", "")
    expected = StreamSVR(effort="fast", **parameters).fit(X, y)
    assert load("new.h5").provenance_["parameters"] == expected.provenance_["parameters"]
    np.testing.assert_array_equal(load("new.h5").predict(X), expected.predict(X))


def test_refit_trains_on_the_validation_rows(run_cli, table):
    table[:150].to_csv("train.csv", index=False)
    table[150:250].to_csv("validation.csv", index=False)
    assert (
        run_cli("fit train.csv --regress --y pay --columns age job --validation validation.csv --refit -o new.h5")[0]
        == 0
    )
    X, y = table[["age", "job"]], table["pay"]
    expected = StreamSVR().fit(X[:150], y[:150], X_val=X[150:250], y_val=y[150:250], refit=True)
    assert load("new.h5").provenance_["n_rows"] == 250
    np.testing.assert_array_equal(load("new.h5").predict(X), expected.predict(X))


@pytest.mark.parametrize("labels", [[1, 2, 10], ["1.10", "none", "x"]])
def test_update_takes_groups_and_declared_classes(run_cli, table, labels):
    rows = table[:300].assign(
        band=np.array(labels)[np.digitize(table["age"][:300], [40, 60])], household=lambda rows: rows["id"] // 5
    )
    first, later = rows[:150].query("age < 60"), rows[150:]
    first.to_parquet("first.parquet", index=False)
    later.to_parquet("later.parquet", index=False)
    options = f"--groups household --classes {' '.join(map(str, labels))} --work-dir run -o new.h5 -q"
    assert run_cli(f"fit first.parquet --classify --y band --columns age --effort fast {options}") == (0, "", "")
    assert "differs from the model's classes" in run_cli(f"update new.h5 later.parquet {options} --classes 1 2")[2]
    assert run_cli(f"update new.h5 later.parquet {options}") == (0, "", "")
    expected = StreamSVC(effort="fast", work_dir="expected")
    for part in first, later:
        expected.partial_fit(part[["age"]], part["band"], classes=labels, groups=part["household"])
    assert load("new.h5").classes_.tolist() == labels
    assert load("new.h5").score(rows, "band") > 0.95
    np.testing.assert_array_equal(load("new.h5").predict_proba(rows), expected.predict_proba(rows))


def test_evaluate(run_cli, table):
    exit_code, stdout, _ = run_cli("evaluate model.h5 data.csv --y rich --roc roc.csv --fpr 0.1")
    printed = {name: float(value) for name, value in map(str.split, stdout.splitlines())}
    model, curve = load("model.h5"), pd.read_csv("roc.csv")
    expected_auc = metrics.roc_auc_score(table["rich"], model.decision_function(table))
    assert exit_code == 0
    assert [printed["auc"], metrics.auc(curve["fpr"], curve["tpr"])] == pytest.approx(
        [expected_auc, expected_auc], abs=1e-3
    )
    assert printed["threshold"] == model.threshold_for_fpr(0.1, table, table["rich"])


def test_inspect(run_cli):
    model = load("model.h5")
    summary = json.loads(run_cli("inspect model.h5 --json")[1])
    assert (summary["classes"], summary["training_rows"]) == (["no", "yes"], 600)
    assert list(summary["importances"]) == ["age", "job"]
    regions = [
        json.loads(command_line) for command_line in run_cli("inspect model.h5 --regions --json")[1].splitlines()
    ]
    assert [region["n_support"] for region in regions] == model.regions_["n_support"].tolist()
    assert model.describe_region(0) in run_cli("inspect model.h5 --regions 0")[1]
    assert model.provenance_["data_hash"] in run_cli("inspect model.h5")[1]


def test_report(run_cli):
    assert run_cli("report model.h5 data.csv --y rich --features age -o page.html -q") == (0, "", "")
    assert "ROC curve for yes" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("command_line", "exit_code", "message"),
    [
        ("", 2, "required: COMMAND"),
        ("fit data.csv -o new.h5", 2, "--classify --regress --one-class is required"),
        ("fit absent.csv --classify -o new.h5", 1, "No such file: absent.csv"),
        ("fit data.csv --classify -o new.h5", 1, "holds: 'id', 'age'"),
        ("fit data.csv --classify --y pay -o new.h5", 1, "not an integer"),
        ("fit data.csv --classify --quantile 0.9 -o new.h5", 1, "--quantile is not supported with --classify"),
        ("fit absent.csv --regress --C big -o new.h5", 1, "C must be"),
        ("fit absent.csv --regress -o absent/new.h5", 1, "The directory does not exist"),
        (f"fit absent.csv --regress -o {'long' * 62}.h5", 1, "cannot be written"),
        ("fit data.csv --regress --y pay -o .", 1, "got a directory"),
        ("fit data.csv --regress --y pay -o link.csv", 1, "is an input"),
        ("fit absent.csv --regress --y pay -o data.csv", 1, "is not a model file"),
        ("predict model.h5 data.csv -o model.h5", 1, "is an input"),
        ("predict model.h5 'dat*.csv' -o data.csv", 1, "is an input"),
        ("predict model.h5 data.csv -o out.xlsx", 1, ".parquet"),
        ("predict data.csv model.h5 -o out.csv", 1, "data.csv"),
        ("evaluate model.h5 data.csv --y rich --roc data.csv", 1, "is an input"),
        ("evaluate model.h5 data.csv --y rich --fpr 5", 1, "from 0 to 1"),
        ("evaluate model.h5 data.csv --y rich --groups id", 1, "needs --test-size"),
        ("evaluate model.h5 data.csv --y rich --coverage 0.8", 1, "this is a classifier"),
        ("evaluate model.h5 data.csv --y rich --exposure id", 1, "exposure applies only to StreamSVR"),
        ("fit data.csv --classify --y rich --exposure id -o new.h5", 1, "--exposure applies only to a regressor"),
        ("fit data.csv --regress --y pay --classes 1 2 -o new.h5", 1, "--classes applies only to a classifier"),
        ("fit data.csv --classify --y age --classes old -o new.h5", 1, "--classes must be integers"),
        ("fit data.csv --regress --y pay --refit -o new.h5", 1, "requires --validation"),
        ("predict model.h5 data.csv --method predict predict_std -o out.csv", 1, "got 'predict_std'"),
        ("inspect absent.h5", 1, "absent.h5"),
        ("inspect model.h5 --regions 99", 1, "got 99"),
        ("report model.h5 -o page.pdf", 1, "ends in .html"),
    ],
)
def test_error_is_one_line_and_modifies_no_file(run_cli, command_line, exit_code, message):
    Path("link.csv").symlink_to("data.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    actual_code, stdout, stderr = run_cli(command_line + " -q" * bool(command_line))
    assert (actual_code, stdout, stderr.count("\n")) == (exit_code, "", 1)
    assert stderr.startswith("streamsvm: error: ")
    assert message in stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_ambiguous_numeric_column_name(run_cli, table):
    table[["age", "pay", "id"]].set_axis(["age", "2", "id"], axis=1).to_parquet("numbered.parquet")
    exit_code, _, stderr = run_cli("fit numbered.parquet --regress --y 2 -o new.h5")
    assert exit_code == 1
    assert "the index of 'id'" in stderr
    assert run_cli("""fit numbered.parquet --regress --y "'2'" -o new.h5""")[0] == 0
    assert load("new.h5").provenance_["target"] == "2"


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_stops_fit_cleanly(tmp_path, signal_number):
    write_thesis_data(tmp_path / "data.h5", 200_000)
    command_line = "-m streamsvm fit data.h5 --regress --loss pinball --work-dir run -o model.h5"
    with subprocess.Popen(
        [sys.executable, *command_line.split()], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        next(message for message in process.stderr if message.startswith("Binning"))
        process.send_signal(signal_number)
        stderr = process.stderr.read()
    assert process.returncode == 128 + signal_number
    assert f"streamsvm: stopped by {signal_number.name}. The same command resumes.\n" in stderr
    assert "Traceback" not in stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.h5", "run"]
