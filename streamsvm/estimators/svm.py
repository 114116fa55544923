"""StreamSVC, StreamSVR and load."""

import os
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import Tags

from streamsvm._utils.metrics import (
    RunningMoments,
    RunningRoc,
    check_known_labels,
    check_rate,
    compute_r_squared,
    find_middle_level,
)
from streamsvm.estimators.base import StreamSVM
from streamsvm.estimators.docstrings import expand_docstring
from streamsvm.estimators.one_class import StreamOneClassSVM
from streamsvm.estimators.parameters import deserialize_parameter, store_parameters
from streamsvm.model.links import ONE_CLASS_LOSS_NAME
from streamsvm.model.storage import load_model, report_invalid_model


@expand_docstring
class StreamSVC(ClassifierMixin, StreamSVM):
    """A classifier made of one exact kernel SVM for each of many overlapping regions.

    The defaults tune all hyperparameters and accept unscaled data, in memory or in files larger than memory.

    Parameters
    ----------
    loss : {"squared_error", "hinge", "logistic"}, default="squared_error"
        The loss function.
    class_weight : "balanced", dict or None, default=None
        Factors on the row weights of each label. Probabilities are those of the weighted data.
    $parameters

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted labels.
    $attributes

    $classifier_example
    >>> model.predict([[-0.5], [0.5]]).tolist()
    ['low', 'high']
    """

    _is_classification = True

    def __init__(
        self,
        loss: str = "squared_error",
        *,
        effort: str = "balanced",
        base_model: str | None = "auto",
        kernel: Any = "auto",
        C: Any = "auto",
        gamma: Any = "auto",
        degree: int = 3,
        coef0: float = 1.0,
        scaling: str | None = "learned",
        selection: str = "validation",
        regions: Any = "tree",
        region_size: int | str = "auto",
        overlap: float | str = "auto",
        blend: str = "smooth",
        n_partitions: int = 1,
        monotonic_cst: Any = None,
        class_weight: Any = None,
        categorical_features: Any = "from_dtype",
        periodic_features: Any = None,
        coordinates: Any = "auto",
        tol: float = 1e-3,
        memory_budget: int | str | None = None,
        n_jobs: int | None = None,
        executor: Any = None,
        work_dir: str | os.PathLike | None = None,
        random_state: Any = 0,
        verbose: bool | int | str = "auto",
    ) -> None:
        store_parameters(self, locals())

    @expand_docstring
    def predict(self, X: Any) -> np.ndarray:
        """Predict the most probable class of each row. This method is thread-safe.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)
            Labels from `classes_`.

        $classifier_example
        >>> model.predict([[-0.5], [0.5]]).tolist()
        ['low', 'high']
        """
        return self._run_method(X, "predict")

    @expand_docstring
    def decision_function(self, X: Any) -> np.ndarray:
        """Return the log odds of each row.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            With two classes, one value that is positive for ``classes_[1]``.

        $classifier_example
        >>> (model.decision_function([[-0.5], [0.5]]) > 0).tolist()
        [True, False]
        """
        return self._run_method(X, "decision_function")

    @expand_docstring
    def predict_proba(self, X: Any) -> np.ndarray:
        """Return class probabilities.

        They are calibrated on held-out rows, unless ``scaling=None`` or ``selection="penalty"``.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            Probabilities in the order of `classes_`.

        $classifier_example
        >>> model.predict_proba([[0.5]]).round().tolist()
        [[1.0, 0.0]]
        """
        return self._run_method(X, "predict_proba")

    @expand_docstring
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithms of the class probabilities. They stay finite where a probability underflows.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            Values in the order of `classes_`.

        $classifier_example
        >>> np.exp(model.predict_log_proba([[0.5]])).round().tolist()
        [[1.0, 0.0]]
        """
        return self._run_method(X, "predict_log_proba")

    @expand_docstring
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute the accuracy in one streaming pass.

        Parameters
        ----------
        $X
        $y

        Returns
        -------
        float
            The weighted fraction of correct predictions.

        $classifier_example
        >>> round(float(model.score(X, y)), 1)
        1.0
        """
        accuracy = RunningMoments()
        for _, truth, predicted, weights in self._iter_labelled_batches(
            X, y, sample_weight, self._fitted_methods.predict
        ):
            accuracy.add(truth == predicted, weights)
        return accuracy.mean

    @expand_docstring
    def roc_curve(self, X: Any, y: Any = None, sample_weight: Any = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Compute the ROC curve of a binary classifier in one streaming pass.

        Parameters
        ----------
        $X
        $y

        Returns
        -------
        fpr, tpr, thresholds : ndarray
            False-positive and true-positive rates, exact at a fine grid of `decision_function` thresholds.

        $classifier_example
        >>> fpr, tpr, thresholds = model.roc_curve(X, y)
        >>> round(float(np.trapezoid(tpr, fpr)), 2)
        1.0
        """
        return self._accumulate_roc(X, y, sample_weight).curve()

    @expand_docstring
    def threshold_for_fpr(self, rate: float, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Find the decision threshold for a false-positive rate. Use rows that the model was not trained on.

        Parameters
        ----------
        rate : float
            The maximum fraction of ``classes_[0]`` that may be classified as positive.
        $X
        $y

        Returns
        -------
        float
            The lowest t on the grid of `roc_curve` at which ``decision_function(X) >= t`` meets `rate`.

        $classifier_example
        >>> X_test = 0.9 * X
        >>> threshold = model.threshold_for_fpr(0.1, X_test, y)
        >>> bool(np.mean(model.decision_function(X_test[y == "high"]) >= threshold) <= 0.1)
        True
        """
        check_rate(rate)
        return self._accumulate_roc(X, y, sample_weight).threshold(rate)

    def _accumulate_roc(self, X: Any, y: Any, sample_weight: Any) -> RunningRoc:
        if self._fitted_predictor.model.n_outputs != 1:
            raise ValueError(f"False-positive rates need two classes, and this model has {len(self.classes_)}")
        roc = RunningRoc()
        for _, truth, scores, weights in self._iter_labelled_batches(
            X, y, sample_weight, self._fitted_methods.decision_function
        ):
            check_known_labels(truth, self.classes_)
            roc.add(scores, truth == self.classes_[1], weights)
        return roc


@expand_docstring
class StreamSVR(RegressorMixin, StreamSVM):
    """A regressor made of one exact kernel SVM for each of many overlapping regions.

    The defaults tune all hyperparameters and accept unscaled data, in memory or in files larger than memory.

    Parameters
    ----------
    loss : str, default="auto"
        "auto" is "squared_error". If the target has gross outliers or noise with no mean, it is "huber" with a
        warning, and if `epsilon` is a number, "epsilon_insensitive". `loss_` holds the choice. Several targets
        require "squared_error", which "auto" then always is.
        "epsilon_insensitive", "huber" and "logistic" are robust to outliers. "pinball" estimates quantiles,
        "squared_error" the mean, and "expectile" expectiles. "poisson" (counts), "gamma" (positive amounts) and
        "tweedie" (amounts with zeros) estimate the mean through a log link. For exposures, pass the rate as the target
        and the exposure as `sample_weight`.
    quantile : float or list of float, default=0.5
        The level τ for "pinball" and "expectile". A list of up to 256 gives a column for each; columns never cross.
    epsilon : "auto" or float, default="auto"
        The half-width of the "epsilon_insensitive" tube, or the residual at which "huber" becomes linear, in the
        target's units. "auto" scales it with the noise. Other losses ignore it.
    power : float, default=1.5
        For "tweedie", the power of the mean to which the variance is proportional, from 1 (Poisson) to 2 (gamma).
    $parameters

    Attributes
    ----------
    $attributes

    $regressor_example
    >>> model.predict([[-0.5], [0.5]]).round(1).tolist()
    [-1.0, 1.0]
    """

    _is_classification = False

    def __init__(
        self,
        loss: str = "auto",
        *,
        quantile: Any = 0.5,
        epsilon: float | str = "auto",
        power: float = 1.5,
        effort: str = "balanced",
        base_model: str | None = "auto",
        kernel: Any = "auto",
        C: Any = "auto",
        gamma: Any = "auto",
        degree: int = 3,
        coef0: float = 1.0,
        scaling: str | None = "learned",
        selection: str = "validation",
        regions: Any = "tree",
        region_size: int | str = "auto",
        overlap: float | str = "auto",
        blend: str = "smooth",
        n_partitions: int = 1,
        monotonic_cst: Any = None,
        categorical_features: Any = "from_dtype",
        periodic_features: Any = None,
        coordinates: Any = "auto",
        tol: float = 1e-3,
        memory_budget: int | str | None = None,
        n_jobs: int | None = None,
        executor: Any = None,
        work_dir: str | os.PathLike | None = None,
        random_state: Any = 0,
        verbose: bool | int | str = "auto",
    ) -> None:
        store_parameters(self, locals())

    @expand_docstring
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the target of each row. This method is thread-safe.

        Parameters
        ----------
        $X
        return_std : bool, default=False
            Whether to also return the standard deviation of a new target around the prediction. It includes the
            noise, grows away from the training rows, and requires what `predict_interval` does.

        Returns
        -------
        y : ndarray of shape (n_rows,), (n_rows, n_levels) or (n_rows, n_targets)
            If `quantile` is a list, a column for each level. The columns never cross.
        std : ndarray of shape (n_rows,) or (n_rows, n_targets)
            Only with `return_std`. About 68% of new targets lie within this distance of their prediction.

        $regressor_example
        >>> model.predict([[-0.5], [0.5]]).round(1).tolist()
        [-1.0, 1.0]
        """
        return self._predict_values(X, return_std)

    @expand_docstring
    def predict_gradient(self, X: Any) -> np.ndarray:
        """Return the analytic derivative of `predict` by each feature, in their own units. This method is thread-safe.

        The base model's trees are piecewise constant and contribute 0, so on noisy data the slope is understated:
        fit with ``base_model=None`` for gradients there. A category or a missing value has a derivative of 0, and a
        time is differentiated by seconds.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows, n_features) or (n_rows, n_outputs, n_features)
            The derivatives.

        $regressor_example
        >>> model.predict_gradient([[0.5]]).round(1).tolist()
        [[2.0]]
        """
        return self._run_method(X, "predict_gradient")

    @expand_docstring
    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return conformal bounds on the target of each row. This method is thread-safe.

        The bounds come from the residuals of rows that were held out during `fit`, scaled by the local noise. They
        widen where a row is far from the training rows.

        Parameters
        ----------
        $X
        coverage : float, default=0.9
            The probability that the bounds contain the target of a new row that is drawn like the training rows.

        Returns
        -------
        ndarray of shape (n_rows, 2) or (n_rows, n_targets, 2)
            The lower and upper bounds.

        Raises
        ------
        ValueError
            If the model has fewer than ``2 / (1 - coverage) - 1`` held-out residuals. It has none if it was fitted
            with ``scaling=None`` and a fixed `kernel`, `C` and `gamma`, or saved by streamsvm 0.1.

        $regressor_example
        >>> model.predict_interval([[0.5]]).round(1).tolist()
        [[1.0, 1.0]]
        """
        return self._run_method(X, "predict_interval", coverage)

    @expand_docstring
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Compute R² in one streaming pass.

        Parameters
        ----------
        $X
        $y

        Returns
        -------
        float
            The weighted R², of the level nearest to 0.5 if there are several. For several targets, the mean of
            their R².

        $regressor_example
        >>> round(float(model.score(X, y)), 1)
        1.0
        """
        model = self._fitted_predictor.model
        outputs = range(model.n_outputs) if model.target_names else [find_middle_level(model.levels)]
        moments = [(RunningMoments(), RunningMoments()) for _ in outputs]
        for _, truth, predicted, weights in self._iter_labelled_batches(
            X, y, sample_weight, self._fitted_predictor.compute_scores
        ):
            for output, column, (targets, errors) in zip(
                outputs, truth.reshape(len(truth), -1).T, moments, strict=True
            ):
                targets.add(column, weights)
                errors.add(np.square(column - predicted[:, output]), weights)
        return float(np.mean([compute_r_squared(errors.mean, targets.variance) for targets, errors in moments]))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = self.get_params()["loss"] in ("auto", "squared_error")
        return tags


@expand_docstring
def load(path: str | os.PathLike) -> StreamSVC | StreamSVR | StreamOneClassSVM:
    """Open a model file that `save` wrote.

    A large model's regions are read and verified on first use. Loading runs no code from the file.

    Parameters
    ----------
    path : path
        The model file.

    Returns
    -------
    StreamSVC, StreamSVR or StreamOneClassSVM
        The fitted estimator.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model file or has a newer format.

    $regressor_example
    >>> from streamsvm import load
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     model.save(f"{directory}/model.h5")
    ...     load(f"{directory}/model.h5").n_features_in_
    1
    """
    model = load_model(path)
    with report_invalid_model(path):
        parameters = {name: deserialize_parameter(value) for name, value in model.provenance.parameters.items()}
        supervised_class = StreamSVR if model.classes is None else StreamSVC
        estimator = (StreamOneClassSVM if model.loss.name == ONE_CLASS_LOSS_NAME else supervised_class)(**parameters)
    estimator._set_model(model)
    return estimator
