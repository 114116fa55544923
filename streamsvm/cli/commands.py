"""The commands. Each validates its output path first, so that a long run cannot fail on it at the end.

Imports of the estimators are deferred, so that `predict` starts without scikit-learn.
"""

import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from streamsvm._utils.atomic_write import get_sidecar_path, hold_file_lock, replace_file_atomically, resolve_target
from streamsvm._utils.metrics import check_rate
from streamsvm._utils.optional_imports import import_optional
from streamsvm.cli.arguments import (
    MODEL_OPTIONS,
    RESOURCE_OPTIONS,
    SOURCE_OPTIONS,
    TRAINING_OPTIONS,
    collect_keyword_arguments,
    parse_literal,
)
from streamsvm.io import Source, open_source
from streamsvm.model.inspection import get_feature_name
from streamsvm.model.storage import load_model
from streamsvm.serving import load_predictor
from streamsvm.serving.writers import select_output_format

if TYPE_CHECKING:
    from streamsvm.estimators.base import StreamSVM


def run_fit(options: Namespace) -> None:
    from streamsvm.estimators import StreamOneClassSVM, StreamSVC, StreamSVR
    from streamsvm.estimators.parameters import parse_resources

    task = "--classify" if options.classify else "--regress" if options.regress else "--one-class"
    model = {"--classify": StreamSVC, "--regress": StreamSVR, "--one-class": StreamOneClassSVM}[task]()
    parameters = collect_keyword_arguments(options, MODEL_OPTIONS, RESOURCE_OPTIONS, TRAINING_OPTIONS)
    parameters.pop("executor", None)
    if unsupported := parameters.keys() - model.get_params().keys():
        raise ValueError(f"--{min(unsupported).replace('_', '-')} is not supported with {task}")
    model.set_params(verbose=not options.quiet, **parameters)
    model._parse_config(model.get_params())  # before the data, as opening a large CSV file takes a while
    parse_resources(model.get_params())
    if options.one_class and (options.validation or (options.groups is not None and options.test_size is None)):
        raise ValueError("--one-class holds out no rows: it takes no --validation, and --groups needs --test-size")
    if options.refit and not options.validation:
        raise ValueError("--refit adds the --validation rows to the final model, so it requires --validation")
    if options.targets:
        if not options.regress or "y" in options:
            raise ValueError("--targets requires --regress, and replaces --y")
        options.y = options.targets[0]  # the rows of a grid, and so its split, follow from the target
    _train_and_save(model, partial(_fit_model, model, options), options)


def _fit_model(model: StreamSVM, options: Namespace, source: Source) -> StreamSVM:
    if options.one_class:
        return model.fit(source)
    X_val = _open_files(options.validation, options, resolve_target(options.output)) if options.validation else None
    classes = _parse_classes(options.classes, bool(options.classes) and source.target_levels is not None)
    return model._fit(source, options.targets, None, options.groups, (X_val, None, None), options.refit, classes)


def _parse_classes(labels: list[str] | None, is_text: bool) -> np.ndarray | None:
    if labels is None:
        return None
    values = labels if is_text else [parse_literal(label) for label in labels]
    if not is_text and not all(isinstance(value, int) for value in values):
        raise ValueError(f"The target is not text, so --classes must be integers, or True and False; got {labels}")
    return np.unique(values)


def run_update(options: Namespace) -> None:
    if "work_dir" not in options:
        raise ValueError("update needs the earlier rows: pass the --work-dir that the model was fitted with")
    resources = collect_keyword_arguments(options, TRAINING_OPTIONS) | {"executor": None}
    model = _load_model(options).set_params(**resources)
    classes = _parse_classes(options.classes, not hasattr(model, "classes_") or model.classes_.dtype.kind == "U")
    _train_and_save(model, partial(model.partial_fit, classes=classes, groups=options.groups), options)


def _train_and_save(model: StreamSVM, train: Callable[[Source], StreamSVM], options: Namespace) -> None:
    from sklearn.base import is_classifier, is_regressor

    if options.classes and not is_classifier(model):
        raise ValueError("--classes applies only to a classifier")
    if "exposure" in options and not is_regressor(model):
        raise ValueError("--exposure applies only to a regressor")
    output_path = _resolve_output_path(options.output, options)
    if output_path.exists() and output_path.stat().st_size and not _is_model_file(output_path):
        raise ValueError(f"{options.output} exists and is not a model file: delete it or choose another output")
    source = _open_data(options, output_path, held_out=False)
    with ExitStack() as stack:
        if address := getattr(options, "executor", None):
            model.executor = stack.enter_context(import_optional("distributed", "--executor").Client(address))
        train(source).save(output_path)


def run_predict(options: Namespace) -> None:
    output_path = _resolve_output_path(options.output, options)
    model = load_predictor(options.model, n_jobs=getattr(options, "n_jobs", None), verbose=not options.quiet)
    select_output_format(Path(options.output))
    methods = options.method or ["predict"]
    method = methods if len(methods) > 1 else methods[0]  # one method's column is named "prediction"
    model.predict_to(_open_data(options, output_path), options.output, method, options.keep, coverage=options.coverage)


def run_evaluate(options: Namespace) -> None:
    from streamsvm.diagnostics import evaluation

    output_path, model = options.roc and _resolve_output_path(options.roc, options), _load_model(options)
    if (output_path or options.fpr is not None) and len(getattr(model, "classes_", ())) != 2:
        raise ValueError("--roc and --fpr require a binary classifier")
    if output_path and output_path.suffix.lower() != ".csv":
        raise ValueError(f"--roc must be a .csv file; got {options.roc}")
    check_rate(options.fpr or 0)
    result = evaluation.evaluate(model, _open_data(options, output_path), coverage=options.coverage)
    metrics = result.metrics()
    if isinstance(result, evaluation.ClassEvaluation):
        if options.fpr is not None:
            metrics["threshold"] = result.roc.threshold(options.fpr)
        if output_path:
            curve = np.column_stack(result.roc.curve())
            with replace_file_atomically(output_path) as temporary_path:
                np.savetxt(temporary_path, curve, "%.17g", ",", header="fpr,tpr,threshold", comments="")
    _print_record(metrics, options.json)


def run_inspect(options: Namespace) -> None:
    from streamsvm.diagnostics.report import summarize_model
    from streamsvm.estimators import load

    model = load(options.model)
    if options.regions is None:
        importances, fitted = model._importances, model._fitted_predictor.model
        ranked = {get_feature_name(fitted, k): importances[k] for k in np.argsort(-importances, kind="stable")}
        details = {"parameters": model.provenance_["parameters"], "importances": ranked}
        _print_record(summarize_model(model) | details, options.json)
        return
    table = model.regions_
    for region in options.regions or range(len(table)):
        heading = {"region": region, "rule": model.describe_region(region)}
        _print_record(heading | dict(zip(table.dtype.names or (), table[region].item(), strict=True)), options.json)


def run_report(options: Namespace) -> None:
    from streamsvm.diagnostics.report import write_report

    output_path, model = _resolve_output_path(options.output, options), _load_model(options)
    source = _open_data(options, output_path) if options.data else None
    write_report(model, output_path, source, features=options.features, by=options.by, coverage=options.coverage)


def _load_model(options: Namespace) -> StreamSVM:
    from streamsvm.estimators import load

    resources = collect_keyword_arguments(options, RESOURCE_OPTIONS)
    return load(options.model).set_params(verbose=not options.quiet, **resources)


def _is_model_file(path: Path) -> bool:
    try:
        load_model(path)
    except ValueError:
        return False
    return True


def _resolve_output_path(path: str, options: Namespace) -> Path:
    output_path = resolve_target(path)
    _check_not_input(output_path, [*options.data, "" if options.command in ("fit", "update") else options.model])
    try:
        with hold_file_lock(get_sidecar_path(output_path, "lock")):  # the first step of an atomic write
            return output_path
    except OSError as error:
        raise OSError(error.errno, f"cannot be written ({error.strerror})", path) from error


def _check_not_input(output_path: Path, inputs: Any) -> None:
    if output_path.exists() and any(Path(path).exists() and output_path.samefile(path) for path in inputs):
        raise ValueError(f"{output_path} is an input: write to another file")


def _open_files(paths: list[str], options: Namespace, output_path: Path | None) -> Source:
    source = open_source(paths, header=options.header, **collect_keyword_arguments(options, SOURCE_OPTIONS))
    if output_path:
        _check_not_input(output_path, source.paths)
    return source


def _open_data(options: Namespace, output_path: Path | None, held_out: bool = True) -> Source:
    if options.command not in ("fit", "update") and options.groups is not None and options.test_size is None:
        raise ValueError("--groups needs --test-size")
    source = _open_files(options.data, options, output_path)
    _check_unambiguous_columns(source, options)
    if options.test_size is None:
        return source
    return source.split(options.test_size, options.split_seed, options.groups)[held_out]


def _check_unambiguous_columns(source: Source, options: Namespace) -> None:
    table = source.parts[0].table
    for name in "y", "columns", "exclude", "sample_weight", "exposure", "text_columns", "groups", "keep", "by":
        keys: Any = getattr(options, name, None)
        for key in keys if isinstance(keys, list) else [keys]:
            is_also_name = isinstance(key, int) and table.get_column(str(key))
            if is_also_name and (indexed_name := table.find_column(key).name) != str(key):
                raise ValueError(
                    f"""{key} is a name and the index of {indexed_name!r}: pass "'{key}'" or {indexed_name!r}"""
                )


def _print_record(values: dict[str, Any], as_json: bool) -> None:
    from streamsvm.diagnostics.report import format_value

    if as_json:  # JSON has no NaN or infinity
        print(json.dumps(json.loads(json.dumps(values), parse_constant=lambda _: None)))
        return
    for name, value in values.items():
        if name == "parameters":
            value = " ".join(f"{key}={item!r}" for key, item in value.items())
        needs_full_precision = name == "threshold"  # rounding could exceed the requested false-positive rate
        print(f"{format_value(name):<18}", value if needs_full_precision else format_value(value))
    if "region" in values:
        print()
