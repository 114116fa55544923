"""The base estimator: fitting, streaming inference, persistence and inspection."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils import Tags

from streamsvm._utils.logs import warn_caller
from streamsvm._utils.metrics import RunningClassWeights
from streamsvm.config import FitConfig
from streamsvm.estimators.contributions import ContributionsMixin
from streamsvm.estimators.docstrings import expand_docstring
from streamsvm.estimators.inputs import validate_inputs
from streamsvm.estimators.parameters import deserialize_parameter, parse_fit_config, parse_resources
from streamsvm.estimators.partial_fit import PartialFitMixin
from streamsvm.estimators.persistence import build_pickle_state, parse_pickle_state
from streamsvm.io import Source
from streamsvm.io.small_batch import SmallBatchConverter
from streamsvm.model import inspection
from streamsvm.model.fitted_model import Model
from streamsvm.model.links import ONE_CLASS_LOSS_NAME
from streamsvm.model.region_rules import describe_region_rule
from streamsvm.model.storage import save_model
from streamsvm.serving.methods import ModelMethods
from streamsvm.serving.streaming import (
    InferenceFunction,
)


class LabelledBatch(NamedTuple):
    """A block of rows with their targets (`truth`) and the inference function's output (`answer`)."""

    X: np.ndarray
    truth: np.ndarray
    answer: np.ndarray
    weights: np.ndarray


class StreamSVM(ContributionsMixin, PartialFitMixin, BaseEstimator):
    """The base of the estimators."""

    _is_classification: ClassVar[bool]
    categorical_features: Any
    executor: Any
    n_jobs: int | None
    verbose: Any

    @expand_docstring
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        refit: bool = False,
    ) -> Self:
        """Train the model.

        With `work_dir` set, the same call resumes an interrupted fit.

        Parameters
        ----------
        $X
        $y
        groups : array-like of shape (n_rows,), str or int, default=None
            The group of each row, such as a patient or a week, or their column. All rows of a group share a
            validation fold, and at least two groups are required. The column remains a feature unless it is excluded.
        X_val : array-like, DataFrame, source or path, default=None
            At least 32 rows on which the hyperparameters, early stopping, the combination and the intervals are
            selected. A random sample of up to 65,536 rows and 2²¹ values serves for that.
        y_val : array-like or str, default=None
            The target of `X_val`. By default, its column that has the name of the target in `X`.
        sample_weight_val : array-like or str, default=None
            The weights of `X_val`. By default, its column that has the name of the weights in `X`, if any.
        refit : bool, default=False
            Whether the final base model and regions also train on `X_val`, after it has served for all selections.

        Returns
        -------
        self
            The fitted estimator.

        Warns
        -----
        ConvergenceWarning
            If a region's duality gap is above `tol`.

        $regressor_example
        >>> model.n_features_in_
        1
        """
        return self._fit(X, y, sample_weight, groups, (X_val, y_val, sample_weight_val), refit)

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any = None,
        validation: tuple = (None,) * 3,
        refit: bool = False,
        classes: Any = None,
    ) -> Self:
        from streamsvm.estimators.fit_inputs import apply_target_count, attach_groups, open_validation_source
        from streamsvm.training.pipeline import fit_model  # deferred: prediction does not need the training code

        parameters = self.get_params(deep=False)
        config, resources = self._parse_config(parameters), parse_resources(parameters)
        if refit and validation[0] is None:
            raise ValueError("refit=True adds the rows of X_val to the final model, and X_val is None")
        unfiltered = self._open_training_source(X, y, sample_weight)
        config, source = (
            apply_target_count(replace(config, refits=bool(refit)), unfiltered),
            unfiltered.prepare_training(self.categorical_features),
        )
        source = source if groups is None else attach_groups(source, unfiltered, groups)
        if self._is_classification and source.parts[0].targets[0].dtype.kind in "mM":
            raise ValueError(f"{source.name}: the target holds times. To use them as classes, convert them to strings.")
        validation_source = open_validation_source(source, type(self).__name__, *validation)
        return self._finish_fit(
            fit_model(source, config, resources, validation_source, classes), config, config.loss.name
        )

    def _parse_config(self, parameters: dict[str, Any]) -> FitConfig:
        return parse_fit_config(parameters, self._is_classification)

    def _open_training_source(self, X: Any, y: Any, sample_weight: Any, is_update: bool = False) -> Source:
        from streamsvm.estimators.fit_inputs import open_regression_source  # deferred, as in _fit

        if is_update:
            return self._create_source(X, y, sample_weight, need_target=True)
        if self._is_classification:
            return validate_inputs(X, y, sample_weight, need_target=True)
        return open_regression_source(X, y, sample_weight)

    def _finish_fit(self, model: Model, config: FitConfig, previous_loss_name: str) -> Self:
        self._set_model(model)
        if model.loss.name not in (config.loss.name, previous_loss_name):
            warn_caller(
                f'The target has gross outliers or noise with no mean, so loss="auto" selected "{model.loss.name}". '
                "Predictions do not estimate the mean, and their total may differ from the target's. "
                'Set loss="squared_error" for the mean.'
            )
        self._warn_about_convergence(config.svm.tol)
        return self

    def _warn_about_convergence(self, tol: float) -> None:
        gaps = self._fitted_predictor.model.regions.summaries["gap"]
        if n_unconverged := np.count_nonzero(~(gaps <= tol)):
            message = (
                f"{n_unconverged} of {len(gaps)} regions stopped above tol={tol:g}, "
                f'with gaps up to {gaps.max():.2g}. See regions_["gap"]. Use a smaller C or scale the features.'
            )
            warn_caller(message, ConvergenceWarning)

    def _set_model(self, model: Model) -> None:
        self._methods, self._small_batch_converter = ModelMethods(model), SmallBatchConverter(model.schema)
        self.n_features_in_ = model.schema.input_schema.n_features
        self.__dict__.pop("feature_names_in_", None)
        self.__dict__.pop("_importances", None)
        if names := model.schema.input_schema.names:
            self.feature_names_in_ = np.array(names, dtype=object)
        if model.classes is not None:
            self.classes_ = model.classes

    @property
    @expand_docstring
    def loss_(self) -> str:
        """The name of the loss that the model was trained with.

        $regressor_example
        >>> model.loss_
        'squared_error'
        """
        return self._fitted_predictor.model.loss.name

    @property
    @expand_docstring
    def validation_score_(self) -> float:
        """An estimate of the weighted mean loss on new rows. Lower is better.

        It is the log loss for a classifier. For a regressor it is in the target's units: the mean squared error for
        "squared_error", the pinball or expectile loss averaged over the levels, the mean deviance for a log link, and
        otherwise the mean absolute error. Several targets are averaged.

        With `X_val`, it is the loss on those rows, before any `refit`. Otherwise it comes from folds that were held out
        of the regions and the base model. It is NaN if no rows were held out: with ``scaling=None`` and a fixed
        `kernel`, `C` and `gamma`, for a classifier with ``scaling=None`` or ``selection="penalty"``, for a one-class
        model, and for a model saved by streamsvm 0.1.

        $regressor_example
        >>> model.validation_score_ < 0.01
        True
        """
        return self._fitted_predictor.model.validation_score

    @property
    def _fitted_methods(self) -> ModelMethods:
        try:
            return self._methods
        except AttributeError:
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit, or use load") from None

    def _create_source(self, X: Any, y: Any = None, sample_weight: Any = None, need_target: bool = False) -> Source:
        if need_target and (target_names := self._fitted_predictor.model.target_names):
            from streamsvm.estimators.fit_inputs import open_scoring_source  # deferred, as in fit

            return open_scoring_source(X, y, sample_weight, self._describe_inputs(), target_names)
        return validate_inputs(X, y, sample_weight, need_target=need_target, model=self._describe_inputs())

    def _iter_labelled_batches(
        self, X: Any, y: Any, sample_weight: Any, infer: InferenceFunction
    ) -> Iterator[LabelledBatch]:
        from streamsvm.preprocessing.target_checks import check_targets  # deferred, as in _fit

        if self._fitted_predictor.model.loss.name == ONE_CLASS_LOSS_NAME:
            raise ValueError("A one-class model has no target to evaluate; use score_samples or decision_function")
        source, start = self._create_source(X, y, sample_weight, need_target=True).drop_unlabelled_rows(), 0
        class_weights = RunningClassWeights(self.classes_) if self._is_classification and source.has_weights else None
        for chunk, block in self._iter_inferences(source, infer):
            check_targets(source, start, chunk, self._is_classification)
            y = chunk.targets if source.target_names else chunk.targets[:, 0]
            truth = y if source.target_levels is None else source.target_levels[y]
            if self._is_classification and (truth.dtype.kind == "U") != (self.classes_.dtype.kind == "U"):
                expected, actual = self.classes_[0].item(), truth[0].item()
                raise ValueError(f"The model has labels such as {expected!r}, but y has labels such as {actual!r}")
            weights = np.ones(len(block)) if chunk.weights is None else chunk.weights
            if class_weights:
                class_weights.add(truth, weights)
            batch = LabelledBatch(chunk.features, truth, block, weights)
            is_labelled = y == y if source.target_levels is None else y >= 0  # or of weight 0
            is_labelled = is_labelled.reshape(len(block), -1).all(axis=1)
            if is_labelled.any():
                yield batch if is_labelled.all() else LabelledBatch(*(array[is_labelled] for array in batch))
            start += len(block)
        if class_weights:
            class_weights.check_totals()

    @expand_docstring
    def predict_to(
        self,
        X: Any,
        path: str | os.PathLike,
        method: str | Sequence[str] = "predict",
        keep: Sequence[str | int] | str | None = None,
        *,
        coverage: float = 0.9,
    ) -> None:
        """Stream a method's results to a file, as the column "prediction".

        The file is written atomically, and the same call resumes after an interruption.

        Parameters
        ----------
        $X
        path : path
            The output file: ``.h5``, ``.nc``, ``.zarr``, ``.parquet`` or ``.csv``.
        method : str or list of str, default="predict"
            The name of a prediction method, or "predict_std" for a regressor's standard deviations. A list writes a
            column for each, under the method's name.
        keep : str, list of str or int, or None, default=None
            The input columns to copy to the output.
        coverage : float, default=0.9
            The coverage of a regressor's ``method="predict_interval"``, which writes a lower and an upper bound.

        $regressor_example
        >>> import h5py
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model.predict_to(X, f"{directory}/predictions.h5")
        ...     with h5py.File(f"{directory}/predictions.h5") as file:
        ...         file["prediction"].shape
        (100,)
        """
        self._write_predictions(X, path, method, keep, coverage)

    @expand_docstring
    def save(self, path: str | os.PathLike) -> None:
        """Write the model atomically to one file, which `streamsvm.load` opens.

        Support vectors are training rows, so the file contains some unless the base model predicts alone.

        Parameters
        ----------
        path : path
            The output file.

        $regressor_example
        >>> from streamsvm import load
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model.save(f"{directory}/model.h5")
        ...     load(f"{directory}/model.h5").n_features_in_
        1
        """
        save_model(self._fitted_predictor.model, path)

    @expand_docstring
    def apply(self, X: Any) -> np.ndarray:
        """Return the index in `regions_` of the region that owns each row.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_partitions)
            The region indices, with a column for each partition if there are several.

        $regressor_example
        >>> model.apply([[0.5]]).tolist()
        [0]
        """
        return self._run_inference(X, partial(inspection.find_owner_regions, self._fitted_predictor))

    @expand_docstring
    def region_weights(self, X: Any) -> Any:
        """Return each region's weight in each prediction.

        Parameters
        ----------
        $X

        Returns
        -------
        scipy.sparse.csr_array of shape (n_rows, n_regions)
            Non-negative weights. Each row sums to 1.

        $regressor_example
        >>> model.region_weights([[0.5]]).toarray().tolist()
        [[1.0]]
        """
        predictor = self._fitted_predictor
        return inspection.build_weight_matrix(predictor, self._run_inference(X, predictor.encode_rows))

    @expand_docstring
    def describe_region(self, region: int) -> str:
        """Return the rule for the points that a region owns.

        Where user-defined boxes overlap, a point satisfies several rules, and its owner is in the box whose boundary is
        farthest away. In a Voronoi rule, ``job[3]`` is one of the coordinates that encode a categorical feature.

        Parameters
        ----------
        region : int
            An index into `regions_`.

        Returns
        -------
        str
            A rule such as ``30 < age <= 45.5 and job in {'cook', missing}``.

        $regressor_example
        >>> model.describe_region(0)
        'everywhere'
        """
        return describe_region_rule(self._fitted_predictor.model, region)

    @property
    @expand_docstring
    def regions_(self) -> np.ndarray:
        """A structured array with one record for each region.

        - n_owned, n_rows: the distinct rows that it owns, and those plus its overlap rows.
        - n_support: its support vector count.
        - n_features: the dimensions of its kernel.
        - kernel: its kernel, or "constant" where one value is exact.
        - C, gamma: as solved, on the region's own scale of features and target.
        - epsilon: in the target's units.
        - gap: the relative duality gap reached.
        - validation_loss: the mean loss on its held-out rows. NaN unless it selected from the user's lists.
        - weight: the sum of its rows' weights.
        - target_scale: the divisor of the target.
        - slope: the calibration factor from raw scores to log odds, for scores near 0.
        - norm: ‖f‖ in the kernel's space, the maximum over its outputs.
        - kernel_bound: the maximum of √k(x, x); infinite for "linear" and "poly".
        - base_model_only: True if validation gave the regions no weight, so that the base model alone predicts.

        $regressor_example
        >>> model.regions_["n_owned"].tolist()
        [100]
        """
        return inspection.build_region_table(self._fitted_predictor.model)

    @property
    @expand_docstring
    def feature_importances_(self) -> np.ndarray:
        """The root-mean-square change in prediction when each feature is drawn anew, normalised to sum to 1.

        It is computed on first use, on up to 256 rows. For wide sparse data, the importance of each projected
        coordinate is divided among the columns in proportion to the spreads of their terms.

        $regressor_example
        >>> model.feature_importances_.tolist()
        [1.0]
        """
        return inspection.compute_input_importances(self._fitted_predictor.model, self._importances)

    @cached_property
    def _importances(self) -> np.ndarray:
        """Of the schema's features, which in a projected model are the projection's coordinates."""
        return inspection.compute_importances(self._fitted_predictor)

    @property
    @expand_docstring
    def provenance_(self) -> dict[str, Any]:
        """A dict that identifies the training data and settings.

        It holds the data's `data_hash`, `n_rows` and `target`, the `parameters` given, the `region_size` and `overlap`
        used, and the `version` of streamsvm.

        $regressor_example
        >>> model.provenance_["n_rows"]
        100
        """
        provenance = asdict(self._fitted_predictor.model.provenance)
        return provenance | {
            "parameters": {name: deserialize_parameter(value) for name, value in provenance["parameters"].items()}
        }

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_methods")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_clone__(self) -> Self:
        """An executor cannot be copied, so clones share it."""
        parameters = self.get_params(deep=False)
        copies = {name: value if name == "executor" else clone(value, safe=False) for name, value in parameters.items()}
        estimator = type(self)(**copies)
        if hasattr(self, "_metadata_request"):
            estimator._metadata_request = clone(self._metadata_request, safe=False)
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        model = self._methods.model if self.__sklearn_is_fitted__() else None
        return build_pickle_state(super().__getstate__(), model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, model = parse_pickle_state(type(self), state)
        super().__setstate__(attributes)
        if model is not None:
            self._set_model(model)
