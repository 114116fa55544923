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


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(600), "age": rng.integers(18, 80, 600), "job": rng.choice(["a", "b"], 600)})
    frame["pay"] = (frame["age"] / 10 + (frame["job"] == "a") + rng.normal(size=600)).round(3)
    return frame.assign(rich=np.where(frame["pay"] > 5, "yes", "no"))


@pytest.fixture
def run_cli(table, tmp_path, monkeypatch, capsys):
    """Return a function from a command line to (exit code, stdout, stderr), run next to data.csv and model.h5."""
    monkeypatch.chdir(tmp_path)
    table.to_csv("data.csv", index=False)
    StreamSVC(region_size=300).fit(table[["age", "job"]], table["rich"]).save("model.h5")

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


@pytest.mark.parametrize("command", ["", "fit", "predict", "evaluate", "inspect", "report"])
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
        ("fit data.csv --classify --y pay -o new.h5", 1, "not a whole number"),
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
        next(message for message in process.stderr if message.startswith("Splitting"))
        process.send_signal(signal_number)
        stderr = process.stderr.read()
    assert process.returncode == 128 + signal_number
    assert f"streamsvm: stopped by {signal_number.name}. The same command resumes.\n" in stderr
    assert "Traceback" not in stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.h5", "run"]
