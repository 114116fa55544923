"""The estimators' `partial_fit`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from streamsvm.estimators.docstrings import expand_docstring
from streamsvm.estimators.parameters import deserialize_parameter, parse_resources, serialize_parameter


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
    def partial_fit(
        self: Any, X: Any, y: Any = None, sample_weight: Any = None, *, classes: Any = None, groups: Any = None
    ) -> Any:
        """Add rows, and give a model as good as a fit on all rows so far.

        The new rows first test the model. If it still serves and they are few, only the regions that own or borrow
        them are retrained. Otherwise all stages run again on all rows.

        The method exists only if `work_dir` is set, as the earlier rows are stored there. On an unfitted estimator it
        calls `fit`. After an error or a crash the model is unchanged, and the same call resumes.

        Parameters
        ----------
        $X
        $y
        classes : array-like, default=None
            A classifier's labels, including those that only later calls will bring. The first call fixes them.
        groups : array-like of shape (n_rows,), str or int, default=None
            As in `fit`. A row that was given no group is a group of its own.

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
            If the model already holds exactly these rows, which are then not added.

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
        from streamsvm.estimators.fit_inputs import apply_target_count, attach_groups
        from streamsvm.training.pipeline import update_model  # deferred: prediction does not need the training code

        if classes is not None:
            if not self._is_classification:
                raise ValueError(f"classes applies only to StreamSVC; got {classes!r}")
            classes = np.unique(np.asarray(classes).tolist())
        if not self.__sklearn_is_fitted__():
            return self._fit(X, y, sample_weight, groups, classes=classes)
        if classes is not None and classes.tolist() != self.classes_.tolist():
            raise ValueError(f"classes={classes.tolist()} differs from the model's classes, {self.classes_.tolist()}")
        model, parameters = self._fitted_predictor.model, self.get_params(deep=False)
        fitted_parameters = {name: serialize_parameter(value) for name, value in type(self)().get_params().items()}
        fitted_parameters |= model.provenance.parameters  # which lack any that are newer than the model
        config = self._parse_config(parameters | {"random_state": fitted_parameters["random_state"]})
        for name, value in config.parameters.items():
            if fitted_parameters[name] != value:
                raise ValueError(
                    f"{name}={parameters[name]!r}, but the model was fitted with "
                    f"{deserialize_parameter(fitted_parameters[name])!r}. "
                    "partial_fit cannot change a parameter: restore it, or call fit on all rows."
                )
        unfiltered = self._open_training_source(X, y, sample_weight, is_update=True)
        source = unfiltered.drop_unlabelled_rows()
        source = (source if groups is None else attach_groups(source, unfiltered, groups)).extend_categories()
        updated = update_model(model, source, apply_target_count(config, source), parse_resources(parameters))
        return self if updated is model else self._finish_fit(updated, config, model.loss.name)
