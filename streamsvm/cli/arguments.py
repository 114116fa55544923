"""The command line's grammar. An option has the name of its Python parameter, and unset ones keep its default."""

import ast
import re
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from streamsvm.version import __version__

EXIT_USAGE = 2


def parse_literal(text: str) -> Any:
    """Parse `text` as a Python literal, or return it unchanged. No code is executed."""
    try:
        return None if text.lower() == "none" else ast.literal_eval(text)
    except SyntaxError, ValueError:
        return text


def parse_column(text: str) -> str | int:
    """Parse an unquoted integer as a column index, and anything else as a column name."""
    return parse_literal(text) if re.fullmatch(r"0|-?[1-9][0-9]*|'[0-9-]+'", text) else text


class Option(NamedTuple):
    name: str
    metavar: str
    help: str
    converter: Callable[[str], Any] = parse_literal
    is_multiple: bool = False


SOURCE_OPTIONS = (
    Option("X", "NAME", "the matrix, table, group or tree inside an HDF5, netCDF, Zarr or ROOT file", str),
    Option("y", "COLUMN", "the target: a column, a dataset or a .npy file (default: the model's, or y)", parse_column),
    Option("columns", "COLUMN", "the features (default: all other columns)", parse_column, is_multiple=True),
    Option("exclude", "COLUMN", "columns that are not features, such as an id", parse_column, is_multiple=True),
    Option("sample_weight", "COLUMN", "the rows' weights", parse_column),
    Option("exposure", "COLUMN", "divides a target of counts or amounts, and weights the rows", parse_column),
    Option("delimiter", "CHAR", r"of CSV cells, \t for a tab (default: detected)", lambda t: t.replace(r"\t", "\t")),
    Option("decimal", "CHAR", "the decimal mark in CSV (default: detected)", str),
    Option("thousands", "CHAR", "the thousands separator in CSV", str),
    Option("date_format", "FORMAT", "the strptime format of dates in text, such as %%d/%%m/%%Y", str),
    Option("encoding", "NAME", "the Python codec of CSV, such as cp1252 (default: utf-8)", str),
    Option("format", "NAME", "csv, libsvm, parquet, hdf5, netcdf, zarr, root or npy (default: detected)", str),
    Option("zero_based", "BOOL", "True if LIBSVM indices start at 0 (default: as in training, or detected)"),
    Option("allow_fill_rows", "BOOL", "True to accept an HDF5 file that ends in rows of fill values"),
    Option("na_values", "TEXT", "texts and numbers that denote a missing value", str, is_multiple=True),
    Option("text_columns", "COLUMN", "numeric-looking CSV columns to read as text", parse_column, is_multiple=True),
    Option("storage_options", "DICT", "fsspec's arguments for a URL, such as \"{'anon': True}\""),
)
MODEL_OPTIONS = (
    Option(
        "loss",
        "NAME",
        "classification: squared_error, hinge, logistic; "
        "regression: auto, epsilon_insensitive, pinball, huber, logistic, squared_error, expectile, "
        "poisson, gamma, tweedie",
    ),
    Option("effort", "LEVEL", "fast, balanced or best"),
    Option("base_model", "KIND", "auto, or none for the regions alone"),
    Option("nu", "FRACTION", "the fraction of training rows that --one-class treats as outliers"),
    Option("power", "POWER", "the variance power of the tweedie loss, from 1 to 2"),
    Option("quantile", "TAU", "one level or several, for the pinball and expectile losses", is_multiple=True),
    Option("epsilon", "WIDTH", "the tube's half-width or Huber's threshold, in the target's units"),
    Option("kernel", "NAME", "any of hyperbolic, rbf, laplacian, matern12, matern32, linear, poly", is_multiple=True),
    Option("C", "COST", "one number fixes it, several are searched", is_multiple=True),
    Option("gamma", "GAMMA", "one number fixes it, several are searched", is_multiple=True),
    Option("degree", "N", "of the poly kernel"),
    Option("coef0", "CONSTANT", "of the poly kernel"),
    Option("scaling", "METHOD", "learned, standard or none"),
    Option("selection", "METHOD", "tune by validation or by penalty"),
    Option("regions", "KIND", "tree, voronoi, or boxes: \"[{'age': (0, 40)}, {'age': (30, None)}]\""),
    Option("region_size", "ROWS", "the maximum number of rows that a region owns"),
    Option("overlap", "FRACTION", "a region's overlap rows, as a fraction of its owned rows"),
    Option("blend", "METHOD", "smooth or average"),
    Option("n_partitions", "N", "randomised partitions to average"),
    Option("class_weight", "WEIGHTS", "balanced, or \"{'spam': 5}\""),
    Option("categorical_features", "COLUMN", "numeric features that are categories", parse_column, is_multiple=True),
    Option("monotonic_cst", "SIGN", "-1, 0 or 1 for each feature, or \"{'bonus': 1}\"", is_multiple=True),
    Option("periodic_features", "PERIODS", "of angles and cycles: \"{'hour': 24}\""),
    Option("coordinates", "COLUMN", "the longitude and the latitude in degrees, auto or none", is_multiple=True),
    Option("tol", "GAP", "the relative duality gap of each region's solution"),
    Option("random_state", "SEED", "the same seed gives the same model"),
)
RESOURCE_OPTIONS = (Option("n_jobs", "N", "the maximum number of cores (default: all)"),)
TRAINING_OPTIONS = (
    Option("memory_budget", "SIZE", "for all processes together, such as 1GiB"),
    Option("work_dir", "DIRECTORY", "stores checkpoints, so that the same command resumes", str),
    Option("executor", "ADDRESS", "of a Dask scheduler, whose workers train the regions", str),
)
METHODS = (
    *("predict", "predict_contributions", "decision_function", "predict_proba", "predict_log_proba"),
    *("predict_interval", "predict_std", "predict_gradient", "score_samples"),
)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"streamsvm: error: {message} (see {self.prog} --help)\n")


def parse_arguments(arguments: Sequence[str] | None) -> Namespace:
    parser = _Parser(
        prog="streamsvm",
        description="Exact kernel SVMs on files far larger than memory.",
        epilog="Exit codes: 0 success, 1 failure, 2 usage error, 130 or 143 stopped by Ctrl-C or SIGTERM.",
    )
    parser.add_argument("--version", action="version", version=f"streamsvm {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, usage: str, description: str) -> ArgumentParser:
        full_usage = f"streamsvm {name} {usage} [options]"
        subparser = commands.add_parser(
            name, usage=full_usage, help=description, description=description, allow_abbrev=False
        )
        if usage.startswith("MODEL"):
            subparser.add_argument("model", metavar="MODEL", help="a file that fit wrote")
        subparser.add_argument("-q", "--quiet", action="store_true", help="show no progress")
        subparser.add_argument("--traceback", action="store_true", help="print the stack trace of an error")
        return subparser

    fit = add_command("fit", "DATA... (--classify | --regress | --one-class) -o MODEL", "train a model and save it")
    task = fit.add_mutually_exclusive_group(required=True)
    task.add_argument("--classify", action="store_true", help="the target is a class")
    task.add_argument("--regress", action="store_true", help="the target is a value")
    task.add_argument("--one-class", action="store_true", help="there is no target: detect outliers")
    fit.add_argument("-o", "--output", required=True, metavar="MODEL", help="the model file to write")
    fit.add_argument("--targets", nargs="+", metavar="NAME", help="several target columns, in place of --y")
    fit.add_argument("--validation", nargs="+", metavar="DATA", help="files to tune on, which are not trained on")
    fit.add_argument("--refit", action="store_true", help="after tuning, also train on the --validation rows")
    _add_options(fit.add_argument_group("model", "Unset options are tuned or take their defaults."), MODEL_OPTIONS)

    update = add_command("update", "MODEL DATA... --work-dir DIRECTORY -o MODEL", "add rows to a model, resumably")
    update.add_argument("-o", "--output", required=True, metavar="MODEL", help="the file to write, which may be MODEL")

    predict = add_command("predict", "MODEL DATA... -o FILE", "write predictions to a file, resumably")
    predict.add_argument("-o", "--output", required=True, metavar="FILE", help="ends in .h5, .nc, .parquet or .csv")
    predict.add_argument(
        "--method", nargs="+", action="extend", choices=METHODS, metavar="NAME", help="any of %(choices)s"
    )
    predict.add_argument("--coverage", type=float, default=0.9, help="of predict_interval (default: 0.9)")
    predict.add_argument("--keep", nargs="+", type=parse_column, metavar="COLUMN", help="to copy, such as an id")

    evaluate = add_command("evaluate", "MODEL DATA...", "print a model's metrics on labelled rows")
    evaluate.add_argument("--roc", metavar="FILE", help="write the ROC curve of two classes to a .csv file")
    evaluate.add_argument("--fpr", type=float, metavar="RATE", help="add the threshold for this false-positive rate")

    inspect = add_command("inspect", "MODEL", "print what a model is and what it was trained from")
    inspect.add_argument("--regions", nargs="*", type=int, metavar="N", help="describe these regions instead, or all")

    report = add_command("report", "MODEL [DATA...] -o PAGE", "write metrics and plots to one HTML file")
    report.add_argument("-o", "--output", required=True, metavar="PAGE", help="ends in .html")
    report.add_argument("--features", nargs="+", type=parse_column, metavar="COLUMN", help="one or two to plot over")
    report.add_argument("--by", type=parse_column, metavar="COLUMN", help="show the error in each of its subgroups")

    for subparser in fit, update:
        subparser.add_argument("--classes", nargs="+", metavar="LABEL", help="all labels, including those of updates")
        _add_data_options(subparser, "+", "the rest", RESOURCE_OPTIONS + TRAINING_OPTIONS)
    for subparser in evaluate, report:
        subparser.add_argument("--coverage", type=parse_literal, default="auto", help="of intervals: 0.9, or none")
    for subparser in evaluate, inspect:
        subparser.add_argument("--json", action="store_true", help="print JSON")
    for subparser in predict, evaluate, report:
        _add_data_options(subparser, "*" if subparser is report else "+", "only those", RESOURCE_OPTIONS)
    return parser.parse_args(arguments)


def _add_data_options(parser: ArgumentParser, nargs: str, split_description: str, resources: Sequence[Option]) -> None:
    parser.add_argument("data", nargs=nargs, metavar="DATA", help="files or globs, in any of the formats of --format")
    group = parser.add_argument_group("data", "A COLUMN is a name, or a zero-based index.")
    _add_options(group, SOURCE_OPTIONS)
    group.add_argument("--header", action=BooleanOptionalAction, help="whether CSV has names (default: detected)")
    group.add_argument(
        "--test-size", type=float, metavar="FRACTION", help=f"hold out rows, and use {split_description}"
    )
    group.add_argument("--split-seed", type=int, default=0, metavar="SEED", help="seeds the split (default: 0)")
    group.add_argument("--groups", type=parse_column, metavar="COLUMN", help="equal values share a split and a fold")
    _add_options(parser.add_argument_group("resources"), resources)


def _add_options(group: Any, options: Sequence[Option]) -> None:
    for name, metavar, text, converter, is_multiple in options:
        list_arguments = {"nargs": "+", "action": "extend"} if is_multiple else {}
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, metavar=metavar, help=text, type=converter, default=SUPPRESS, **list_arguments)


def collect_keyword_arguments(options: Namespace, *option_groups: Sequence[Option]) -> dict[str, Any]:
    """Return the options in `option_groups` that the user set, as keyword arguments."""
    keywords = {}
    for name, _, _, converter, is_multiple in (option for option_group in option_groups for option in option_group):
        if name in options:
            value = getattr(options, name)
            is_single = is_multiple and converter is parse_literal and len(value) == 1
            is_sign_list = name == "monotonic_cst" and value[0] in (-1, 0, 1)
            keywords[name] = value[0] if is_single and not is_sign_list else value
    return keywords
