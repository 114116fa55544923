"""The estimators' `partial_fit`."""

from collections.abc import Callable
from typing import Any

from streamsvm.config import FitConfig
from streamsvm.estimators.docstrings import expand_docstring
from streamsvm.estimators.parameters import deserialize_parameter, parse_fit_config, parse_resources
from streamsvm.io import Source


class _WorkDirectoryMethod:
    """Like scikit-learn's `available_if`, whose error does not state the condition."""

    def __init__(self, method: Callable) -> None:
        self._method = method

    def __get__(self, estimator: Any, owner: type | None = None) -> Callable:
        if estimator is not None and estimator.work_dir is None:
            raise AttributeError(
                "partial_fit needs the earlier rows, which fit keeps in work_dir, but work_dir is None. Set it before "
                "fit. A model file or pickle does not store it: after loading, call set_params(work_dir=...)."
            )
        return self._method.__get__(estimator, owner)


class PartialFitMixin:
    @_WorkDirectoryMethod
    @expand_docstring
    def partial_fit(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Add rows: retrain the regions that own or borrow them, and split those that outgrow `region_size`.

        The method exists only if `work_dir` is set, as the earlier rows are stored there. On an unfitted estimator it
        calls `fit`. The encoder is not fitted again. Nor are the base model, hyperparameters, calibration and
        intervals, unless there is a base model and it outweighs the regions or the rows grow by over 10%: then those
        and all regions are. After an error or a crash the model is unchanged, and the same call resumes.

        Parameters
        ----------
        $X
        $y

        Returns
        -------
        self
            The updated estimator.

        Raises
        ------
        ValueError
            If `work_dir` does not hold this model's rows, a parameter has changed since `fit`, or `y` has a new class.

        Warns
        -----
        UserWarning
            If the model already holds exactly these rows, which are then not added, or if the parts that are not
            fitted again limit their effect, as for a new category.

        Examples
        --------
        >>> import numpy as np
        >>> import tempfile
        >>> from streamsvm import StreamSVR
        >>> X = np.linspace(0, 3, 150).reshape(-1, 1)
        >>> y = np.sin(X[:, 0])
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     model = StreamSVR(work_dir=directory).fit(X[:100], y[:100]).partial_fit(X[100:], y[100:])
        >>> model.predict([[2.5]]).round(1).tolist()
        [0.6]
        """
        from streamsvm.estimators.fit_inputs import apply_target_count
        from streamsvm.training.refit import update_model  # deferred: prediction does not need the training code

        if not self.__sklearn_is_fitted__():
            return self.fit(X, y, sample_weight)
        model, parameters = self._fitted_predictor.model, self.get_params(deep=False)
        fitted_parameters = model.provenance.parameters
        config = self._parse_config(parameters | {"random_state": fitted_parameters.get("random_state", 0)})
        for name, value in fitted_parameters.items():
            if config.parameters[name] != value:
                raise ValueError(
                    f"{name}={parameters[name]!r}, but the model was fitted with {deserialize_parameter(value)!r}. "
                    "partial_fit cannot change a parameter: restore it, or call fit on all rows."
                )
        source = self._create_update_source(X, y, sample_weight)
        updated = update_model(model, source, apply_target_count(config, source), parse_resources(parameters))
        if updated is not model:
            self._set_model(updated)
            self._warn_about_convergence(config.tol)
        return self

    def _parse_config(self: Any, parameters: dict[str, Any]) -> FitConfig:
        return parse_fit_config(parameters, self._is_classification)

    def _create_update_source(self: Any, X: Any, y: Any, sample_weight: Any) -> Source:
        return self._create_source(X, y, sample_weight, need_target=True).drop_unlabelled_rows()
