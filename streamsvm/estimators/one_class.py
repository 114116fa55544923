"""StreamOneClassSVM."""

import os
from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from streamsvm.config import FitConfig
from streamsvm.estimators.base import StreamSVM
from streamsvm.estimators.docstrings import expand_docstring
from streamsvm.estimators.fit_inputs import open_unlabelled_source
from streamsvm.estimators.parameters import parse_one_class_config, store_parameters
from streamsvm.io import Source


@expand_docstring
class StreamOneClassSVM(OutlierMixin, StreamSVM):
    """An outlier detector made of one exact one-class SVM for each of many overlapping regions.

    All regions share one kernel and put their boundary at a score of 1, so scores compare across regions.

    Parameters
    ----------
    nu : float, default=0.05
        The weighted fraction of training rows that are outliers, between 0 and 1.
    kernel : {"rbf", "laplacian", "matern12", "matern32", "hyperbolic"}, default="rbf"
        The kernel, as in `StreamSVR`.
    gamma : "scale" or float, default="scale"
        The kernel's γ, on the scaled features. A larger one detects smaller gaps between the training rows. "scale"
        is ``1 / (n_features * X.var())``.
    scaling : {"standard", None}, default="standard"
        Whether each feature is scaled to unit variance.
    region_size : "auto" or int, default="auto"
        The maximum number of distinct rows that a region owns.
    overlap : "auto" or float, default="auto"
        The number of neighbouring rows that a region also trains on, relative to the number it owns, from 0 to 16.
    $run_parameters

    Attributes
    ----------
    offset_ : float
        The `nu` quantile of the training rows' scores. ``decision_function = score_samples - offset_``.
    $attributes

    $outlier_example
    >>> model.predict([[0, 0], [5, 5]]).tolist()
    [1, -1]
    """

    _is_classification = False

    def __init__(
        self,
        nu: float = 0.05,
        *,
        kernel: str = "rbf",
        gamma: float | str = "scale",
        scaling: str | None = "standard",
        region_size: int | str = "auto",
        overlap: float | str = "auto",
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
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:  # type: ignore[override]
        """Train the model. With `work_dir` set, the same call resumes an interrupted fit.

        Parameters
        ----------
        $X
        y : array-like or str, default=None
            Ignored. A column of this name is not a feature.
        sample_weight : array-like of shape (n_rows,) or str, default=None
            Non-negative row weights, or the name of their column.

        Returns
        -------
        self
            The fitted estimator.

        $outlier_example
        >>> model.n_features_in_
        2
        """
        return self._fit(X, y, sample_weight)

    def _parse_config(self, parameters: dict[str, Any]) -> FitConfig:
        return parse_one_class_config(parameters)

    def _open_training_source(self, X: Any, y: Any, sample_weight: Any, is_update: bool = False) -> Source:
        return open_unlabelled_source(X, y, sample_weight, self._describe_inputs() if is_update else None)

    @property
    @expand_docstring
    def offset_(self) -> float:
        """The score below which a row is an outlier.

        $outlier_example
        >>> float(np.mean(model.score_samples(X) < model.offset_).round(1))
        0.0
        """
        return -float(self._fitted_predictor.model.combination.intercepts[0])

    @expand_docstring
    def predict(self, X: Any) -> np.ndarray:
        """Label each row as an inlier or an outlier. This method is thread-safe.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)
            1 for an inlier and -1 for an outlier.

        $outlier_example
        >>> model.predict([[0, 0], [5, 5]]).tolist()
        [1, -1]
        """
        return self._run_method(X, "predict")

    @expand_docstring
    def decision_function(self, X: Any) -> np.ndarray:
        """Return each row's score minus `offset_`.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)
            Negative for an outlier.

        $outlier_example
        >>> (model.decision_function([[0, 0], [5, 5]]) < 0).tolist()
        [False, True]
        """
        return self._run_method(X, "decision_function")

    @expand_docstring
    def score_samples(self, X: Any) -> np.ndarray:
        """Return how typical each row is.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows,)
            About 1 or more among the training rows, falling to 0 far from them.

        $outlier_example
        >>> model.score_samples([[50, 50]]).round(2).tolist()
        [0.0]
        """
        return self._run_method(X, "score_samples")
