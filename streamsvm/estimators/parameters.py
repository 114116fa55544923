"""Checking an estimator's parameters, with errors that say what to change."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import bitmath
import numpy as np
from sklearn.utils import check_random_state

from streamsvm.config import EFFORTS, PENALTY_STRENGTH, EncoderConfig, FitConfig, PartitionConfig, Resources, SvmConfig
from streamsvm.model.kernels import KERNEL_NAMES, KERNELS
from streamsvm.model.serialization import MAX_DEGREE
from streamsvm.serving.job_count import resolve_job_count

if TYPE_CHECKING:
    from streamsvm.svm.losses import Loss

RESOURCE_NAMES = ("memory_budget", "n_jobs", "executor", "work_dir", "verbose")
MAX_PARTITIONS = 64
MAX_BOXES = 256
MAX_LEVELS = 256
MAX_OVERLAP = 16
_ONE_CLASS_SETTINGS = {  # the parameters of StreamSVR that StreamOneClassSVM does not have
    "loss": "squared_error",
    "effort": "balanced",
    "base_model": None,
    "C": "auto",
    "selection": "validation",
    "regions": "tree",
    "blend": "smooth",
    "n_partitions": 1,
    "degree": 3,
    "coef0": 1.0,
    "monotonic_cst": None,
}
_ONE_CLASS_REGION_SHAPE = 1024, 1.5  # no loss selects one, and a boundary needs many rows on both sides


def _check_parameter(is_valid: object, name: str, expected: str, value: Any) -> None:
    if not is_valid:
        raise ValueError(f"{name} must be {expected}; got {value!r}")


def _is_keyword(value: Any, keyword: str) -> bool:
    return isinstance(value, str) and value == keyword


def _is_number(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and bool(np.isfinite(float(value)))  # type: ignore[arg-type]


def _is_positive(value: Any) -> bool:
    return _is_number(value) and value > 0


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or (isinstance(value, np.ndarray) and value.ndim == 1)


def _parse_choice(name: str, value: Any, choices: Sequence[str | None]) -> Any:
    _check_parameter(isinstance(value, str | None) and value in choices, name, f"one of {list(choices)}", value)
    return value


def _parse_values(name: str, value: Any, is_valid: Callable[[Any], bool], expected: str) -> tuple:
    values = tuple(value) if _is_list(value) else (value,)
    _check_parameter(values and all(map(is_valid, values)), name, f"{expected}, or a list of them", value)
    return values


def _parse_search_grid(name: str, value: Any) -> tuple[float, ...]:
    if _is_keyword(value, "auto"):
        return ()
    return tuple(sorted(set(map(float, _parse_values(name, value, _is_positive, '"auto", a positive number')))))


def _parse_auto(name: str, value: Any, is_valid: Callable[[Any], bool], expected: str) -> Any:
    _check_parameter(_is_keyword(value, "auto") or is_valid(value), name, f'"auto" or {expected}', value)
    return None if _is_keyword(value, "auto") else serialize_parameter(value)


def _parse_boxes(regions: Any) -> tuple[dict[Any, tuple[float, float]], ...]:
    expected = (
        f'"tree", "voronoi", or a list of up to {MAX_BOXES} boxes such as [{{"age": (0, 40)}}, {{"age": (30, None)}}]'
    )
    if isinstance(regions, str):
        _check_parameter(regions in ("tree", "voronoi"), "regions", expected, regions)
        return ()
    is_box_list = (
        _is_list(regions) and 0 < len(regions) <= MAX_BOXES and all(isinstance(box, Mapping) for box in regions)
    )
    _check_parameter(is_box_list, "regions", expected, regions)
    return tuple({key: _parse_interval(key, bounds) for key, bounds in box.items()} for box in regions)


def _parse_interval(key: Any, bounds: Any) -> tuple[float, float]:
    name, expected = f"The bounds of {key!r} in regions", "(low, high), with None for an open end"
    _check_parameter(
        _is_list(bounds) and len(bounds) == 2 and all(isinstance(e, Real | None) for e in bounds),
        name,
        expected,
        bounds,
    )
    low, high = -np.inf if bounds[0] is None else float(bounds[0]), np.inf if bounds[1] is None else float(bounds[1])
    _check_parameter(low <= high, name, expected, bounds)
    return low, high


def serialize_parameter(value: Any) -> Any:
    """A parameter in JSON's types. A mapping's keys need not be text, so it is stored as pairs."""
    if isinstance(value, Mapping):
        return {"pairs": [[serialize_parameter(key), serialize_parameter(item)] for key, item in value.items()]}
    if isinstance(value, np.generic):
        return value.item()
    is_collection = hasattr(value, "__len__") and not isinstance(value, str)
    return [serialize_parameter(item) for item in value] if is_collection else value


def deserialize_parameter(value: Any) -> Any:
    """The inverse of `serialize_parameter`. Bounds, the only lists inside a mapping, are tuples again."""
    if isinstance(value, dict):
        return {key: tuple(item) if isinstance(item, list) else item for key, item in value["pairs"]}
    return [deserialize_parameter(item) for item in value] if isinstance(value, list) else value


def _parse_loss(parameters: dict[str, Any], is_classification: bool) -> tuple[Loss, tuple[float, ...], float | None]:
    """Return the loss, its levels and its epsilon."""
    from streamsvm.svm.losses import LOSSES, deviance, find_loss  # deferred: prediction does not need the solver

    names = [loss.name for loss in LOSSES if loss.is_classification == is_classification and loss.has_target]
    name = _parse_choice("loss", parameters["loss"], names if is_classification else ["auto", *names])
    epsilon = _parse_auto("epsilon", parameters.get("epsilon", "auto"), lambda e: _is_number(e) and e >= 0, "0 or more")
    automatic_name = "squared_error" if epsilon is None else "epsilon_insensitive"
    loss = find_loss(automatic_name if name == "auto" else name, is_classification)
    _check_parameter(
        epsilon != 0 or not loss.requires_positive_epsilon, "epsilon", f'positive for loss="{loss.name}"', epsilon
    )
    power = parameters.get("power", deviance.TweedieLoss.power)
    _check_parameter(_is_number(power) and 1 <= power <= 2, "power", "a number from 1 to 2", power)
    if isinstance(loss, deviance.TweedieLoss):
        loss = deviance.TweedieLoss(float(power))
    elif power != deviance.TweedieLoss.power:
        raise ValueError(f'power={power!r} does not apply to loss="{name}"; it requires loss="tweedie"')
    quantile = parameters.get("quantile", 0.5)
    levels = _parse_values(
        "quantile", quantile, lambda tau: _is_number(tau) and 0 < tau < 1, "a number between 0 and 1"
    )
    _check_parameter(len(levels) <= MAX_LEVELS, "quantile", f"a list of at most {MAX_LEVELS} levels", len(levels))
    if not loss.has_level and (_is_list(quantile) or quantile != 0.5):
        choices = [other.name for other in LOSSES if other.has_level]
        raise ValueError(f'quantile={quantile!r} does not apply to loss="{name}"; it requires one of {choices}')
    return loss, tuple(map(float, levels)), epsilon


def _parse_encoder_config(parameters: dict[str, Any]) -> EncoderConfig:
    periods, coordinates = parameters["periodic_features"], parameters["coordinates"]
    is_valid = periods is None or (isinstance(periods, Mapping) and all(map(_is_positive, periods.values())))
    _check_parameter(
        is_valid, "periodic_features", 'None, or positive periods by feature such as {"hour": 24}', periods
    )
    is_valid = (
        coordinates is None or _is_keyword(coordinates, "auto") or (_is_list(coordinates) and len(coordinates) == 2)
    )
    _check_parameter(is_valid, "coordinates", '"auto", None or the features (longitude, latitude)', coordinates)
    return EncoderConfig(
        _parse_choice("scaling", parameters["scaling"], ["learned", "standard", None]),
        dict(periods or {}),
        None if isinstance(coordinates, str) else () if coordinates is None else tuple(coordinates),
    )


def _parse_svm_config(parameters: dict[str, Any], epsilon: float | None) -> SvmConfig:
    kernel, tol, degree, coef0 = (parameters[name] for name in ("kernel", "tol", "degree", "coef0"))
    expected, kernels = f'"auto", one of {list(KERNEL_NAMES)}', tuple[str, ...]()
    if not _is_keyword(kernel, "auto"):
        kernels = _parse_values("kernel", kernel, lambda name: isinstance(name, str) and name in KERNEL_NAMES, expected)
    _check_parameter(_is_positive(tol) and tol < 1, "tol", "between 0 and 1", tol)
    _check_parameter(
        _is_number(degree, Integral) and 1 <= degree <= MAX_DEGREE,
        "degree",
        f"an integer from 1 to {MAX_DEGREE}",
        degree,
    )
    _check_parameter(
        _is_number(coef0) and coef0 >= 0, "coef0", "0 or more, so that the kernel is positive definite", coef0
    )
    has_scale_gamma = _is_keyword(parameters["gamma"], "scale")
    has_penalty = _parse_choice("selection", parameters["selection"], ["validation", "penalty"]) == "penalty"
    return SvmConfig(
        kernels=tuple(dict.fromkeys(map(str, kernels))),
        c_values=_parse_search_grid("C", parameters["C"]),
        gammas=(1.0,) if has_scale_gamma else _parse_search_grid("gamma", parameters["gamma"]),
        has_scale_gamma=has_scale_gamma,
        degree=int(degree),
        coef0=float(coef0),
        epsilon=epsilon,
        tol=float(tol),
        is_learned=parameters["scaling"] == "learned",
        is_unscaled=parameters["scaling"] is None,
        penalty_strength=PENALTY_STRENGTH * has_penalty,
    )


def _parse_partition_config(parameters: dict[str, Any]) -> PartitionConfig:
    size, overlap, count = parameters["region_size"], parameters["overlap"], parameters["n_partitions"]
    _check_parameter(
        _is_number(count, Integral) and 1 <= count <= MAX_PARTITIONS,
        "n_partitions",
        f"an integer from 1 to {MAX_PARTITIONS}",
        count,
    )
    return PartitionConfig(
        region_size=_parse_auto(
            "region_size", size, lambda n: _is_number(n, Integral) and n >= 2, "an integer above 1"
        ),
        overlap=_parse_auto(
            "overlap", overlap, lambda s: _is_number(s) and 0 <= s <= MAX_OVERLAP, f"0 to {MAX_OVERLAP}"
        ),
        is_voronoi=_is_keyword(parameters["regions"], "voronoi"),
        boxes=_parse_boxes(parameters["regions"]),
        partition_count=int(count),
        is_smooth=_parse_choice("blend", parameters["blend"], ["smooth", "average"]) == "smooth",
    )


def _parse_constraints(constraints: Any, has_base_model: bool) -> Any:
    signs = (
        constraints.values() if isinstance(constraints, Mapping) else constraints if _is_list(constraints) else [None]
    )
    is_valid = constraints is None or all(_is_number(sign) and sign in (-1, 0, 1) for sign in signs)
    _check_parameter(is_valid, "monotonic_cst", "None, or a list or dict of -1, 0 and 1", constraints)
    if any(signs) and not has_base_model:
        raise ValueError(
            "monotonic_cst acts through the base model, so it requires the defaults of base_model, scaling and "
            'selection, and a kernel other than "linear" and "poly"'
        )
    return constraints


def _parse_seed(random_state: Any) -> int:
    is_integer = _is_number(random_state, Integral)
    is_valid = is_integer or isinstance(random_state, np.random.RandomState | None)
    _check_parameter(is_valid, "random_state", "an integer, a RandomState or None", random_state)
    seed = int(random_state if is_integer else check_random_state(random_state).randint(2**32))
    _check_parameter(0 <= seed < 2**32, "random_state", "from 0 to 2**32 - 1", random_state)
    return seed


def parse_fit_config(parameters: dict[str, Any], is_classification: bool) -> FitConfig:
    (loss, levels, epsilon), encoder = _parse_loss(parameters, is_classification), _parse_encoder_config(parameters)
    svm, effort = (
        _parse_svm_config(parameters, epsilon),
        EFFORTS[_parse_choice("effort", parameters["effort"], list(EFFORTS))],
    )
    # Trees would keep a linear kernel from extrapolating, and only held-out rows can weigh them against the regions.
    is_requested = _parse_choice("base_model", parameters["base_model"], ["auto", None]) is not None
    has_base_model = is_requested and svm.is_learned and svm.is_stationary and not svm.penalty_strength
    constraints, class_weight = (
        _parse_constraints(parameters["monotonic_cst"], has_base_model),
        parameters.get("class_weight"),
    )
    if isinstance(class_weight, Mapping):
        is_valid_weight = all(_is_number(weight) and weight >= 0 for weight in class_weight.values())
    else:
        is_valid_weight = class_weight is None or _is_keyword(class_weight, "balanced")
    _check_parameter(
        is_valid_weight, "class_weight", 'None, "balanced", or a dict of weights of 0 or more', class_weight
    )
    parameters = parameters | {"random_state": _parse_seed(parameters["random_state"])}
    return FitConfig(
        loss=loss,
        selects_loss=_is_keyword(parameters["loss"], "auto") and epsilon is None,
        levels=levels,
        class_weight=class_weight,
        seed=parameters["random_state"],
        parameters={
            name: serialize_parameter(value) for name, value in parameters.items() if name not in RESOURCE_NAMES
        },
        encoder=encoder,
        base_model=replace(effort.base_model, monotonic=constraints) if has_base_model else None,
        metric=effort.metric,
        partition=_parse_partition_config(parameters),
        svm=svm,
        search=effort.search,
    )


def parse_one_class_config(parameters: dict[str, Any]) -> FitConfig:
    from streamsvm.svm.losses.one_class import OneClassLoss  # deferred, as in _parse_loss

    nu, gamma = parameters["nu"], parameters["gamma"]
    _check_parameter(_is_number(nu) and 0 < nu < 1, "nu", "a number between 0 and 1", nu)
    _check_parameter(_is_keyword(gamma, "scale") or _is_positive(gamma), "gamma", '"scale" or a positive number', gamma)
    _parse_choice("kernel", parameters["kernel"], [name for name, kernel in KERNELS.items() if kernel.stationary])
    _parse_choice("scaling", parameters["scaling"], ["standard", None])
    config = parse_fit_config(parameters | _ONE_CLASS_SETTINGS, is_classification=False)
    return replace(
        config,
        loss=OneClassLoss(),
        levels=(float(nu),),
        parameters={name: value for name, value in config.parameters.items() if name in parameters},
        svm=replace(config.svm, c_values=(1.0,), is_unscaled=True),  # the search derives C from nu
        search=replace(config.search, iterative_shapes=(_ONE_CLASS_REGION_SHAPE,)),
    )


def store_parameters(estimator: object, arguments: dict[str, Any]) -> None:
    estimator.__dict__.update((name, value) for name, value in arguments.items() if name != "self")


def _parse_byte_count(text: str) -> float:
    """Parse a size in any letter case: "2GB" and "2g" are decimal, and "2GiB" is binary."""
    return bitmath.parse_string(text.strip().upper().replace("I", "i"), strict=False, system=bitmath.SI).bytes


def parse_resources(parameters: dict[str, Any]) -> Resources:
    budget, executor, work_dir = parameters["memory_budget"], parameters["executor"], parameters["work_dir"]
    expected = 'None, a number of bytes, or a size such as "2GB"'
    try:
        n_bytes = _parse_byte_count(budget) if isinstance(budget, str) else budget
    except ValueError:
        n_bytes = 0
    _check_parameter(n_bytes is None or (_is_number(n_bytes) and n_bytes >= 1), "memory_budget", expected, budget)
    _check_parameter(
        executor is None or hasattr(executor, "submit"), "executor", "a Dask client or an Executor", executor
    )
    _check_parameter(isinstance(work_dir, str | os.PathLike | None), "work_dir", "None or a directory path", work_dir)
    verbose = parameters["verbose"]
    _check_parameter(
        _is_keyword(verbose, "auto") or isinstance(verbose, Integral), "verbose", '"auto", True or False', verbose
    )
    return Resources(
        None if n_bytes is None else int(n_bytes), resolve_job_count(parameters["n_jobs"]), executor, work_dir, verbose
    )
