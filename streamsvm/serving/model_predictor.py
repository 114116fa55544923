"""`load_predictor` and the object that it returns."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamsvm.io import Source, convert_to_source
from streamsvm.io.opening import is_path_input
from streamsvm.io.small_batch import SmallBatchConverter
from streamsvm.model.fitted_model import Model
from streamsvm.model.storage import load_model
from streamsvm.serving.inference import InferenceMixin
from streamsvm.serving.job_count import resolve_job_count
from streamsvm.serving.methods import ModelMethods


class ModelPredictor(InferenceMixin):
    """The prediction methods of a saved model. They are thread-safe, and return what the estimator's return.

    Every `X` is one row (a list or a dict), a list of rows, a dict of columns, a dense or sparse array, a data frame
    or a source. A string or a path raises TypeError.

    Attributes
    ----------
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of shape (n_features_in_,) or None
        The feature names, if the training data had them.
    classes_ : ndarray of shape (n_classes,) or None
        The sorted labels of a classifier.
    """

    def __init__(self, model: Model, n_jobs: int | None = 1, verbose: bool | str = False) -> None:
        self._methods, self._small_batch_converter = ModelMethods(model), SmallBatchConverter(model.schema)
        self.n_jobs, self.verbose = resolve_job_count(n_jobs), verbose
        schema = model.schema.input_schema
        self.n_features_in_, self.classes_ = schema.n_features, model.classes
        self.feature_names_in_ = np.array(schema.names, dtype=object) if schema.names else None

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return each row's label or value, with a column for each output. A regressor also takes `return_std`."""
        return self._predict_values(X, return_std)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return a classifier's probabilities, of shape (n_rows, n_classes)."""
        return self._run_method(X, "predict_proba")

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the logarithms of a classifier's probabilities."""
        return self._run_method(X, "predict_log_proba")

    def decision_function(self, X: Any) -> np.ndarray:
        """Return a classifier's log odds, of shape (n_rows,) or (n_rows, n_classes)."""
        return self._run_method(X, "decision_function")

    def score_samples(self, X: Any) -> np.ndarray:
        """Return an outlier detector's scores, of shape (n_rows,)."""
        return self._run_method(X, "score_samples")

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return a regressor's bounds, of shape (n_rows, 2), which contain a target with probability `coverage`."""
        return self._run_method(X, "predict_interval", coverage)

    def predict_gradient(self, X: Any) -> np.ndarray:
        """Return a regressor's derivative by each feature, as `StreamSVR.predict_gradient` does."""
        return self._run_method(X, "predict_gradient")

    def predict_contributions(self, X: Any) -> Any:
        """Return each feature's contribution and then the base value, as `StreamSVR.predict_contributions` does."""
        return self._predict_contributions(X)

    def predict_to(
        self,
        X: Any,
        path: str | os.PathLike,
        method: str | Sequence[str] = "predict",
        keep: Sequence[str | int] | str | None = None,
        *,
        coverage: float = 0.9,
    ) -> None:
        """Stream the results of `method` to `path`, as `StreamSVR.predict_to` does. Open files with `open_source`."""
        self._write_predictions(X, path, method, keep, coverage)

    @property
    def _fitted_methods(self) -> ModelMethods:
        return self._methods

    def _create_source(self, X: Any) -> Source:
        if is_path_input(X, need_target=False):
            raise TypeError(f"X must be a row, a list of rows, an array or a data frame; got {type(X).__name__}")
        return convert_to_source(X, need_target=False, model=self._describe_inputs())


def load_predictor(path: str | os.PathLike, *, n_jobs: int | None = 1, verbose: bool | str = False) -> ModelPredictor:
    """Open a model file for prediction only.

    Unlike `load`, this does not import scikit-learn, and the result never treats an input as a path.

    Parameters
    ----------
    path : path
        The model file that `save` wrote.
    n_jobs : int or None, default=1
        The maximum number of threads for one large batch. None and -1 mean all cores.
    verbose : "auto" or bool, default=False
        Whether large batches show their progress.

    Returns
    -------
    ModelPredictor
        It has the estimators' prediction methods.

    Raises
    ------
    ValueError
        If the file is damaged, is not a model file or has a newer format.

    Examples
    --------
    >>> import tempfile
    >>> from streamsvm import StreamSVC, load_predictor
    >>> ages = list(range(100))
    >>> model = StreamSVC().fit({"age": ages}, ["young" if age < 50 else "old" for age in ages])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     model.save(f"{directory}/model.h5")
    ...     load_predictor(f"{directory}/model.h5").predict({"age": 80}).tolist()
    ['old']
    """
    return ModelPredictor(load_model(path), n_jobs, verbose)
