"""A model's public methods, on rows of features as a source gives them."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from streamsvm._utils.metrics import compute_log_softmax, compute_probabilities
from streamsvm.model.contributions import ContributionExplainer, list_contribution_names
from streamsvm.model.fitted_model import Model
from streamsvm.model.inspection import get_feature_name
from streamsvm.model.links import ONE_CLASS_LOSS_NAME
from streamsvm.model.predictor import Predictor
from streamsvm.serving.streaming import InferenceFunction

CLASSIFIER_METHODS = ("predict", "predict_contributions", "decision_function", "predict_proba", "predict_log_proba")
ONE_CLASS_METHODS = ("predict", "predict_contributions", "decision_function", "score_samples")
REGRESSOR_METHODS = ("predict", "predict_contributions", "predict_interval", "predict_std", "predict_gradient")


class ModelMethods:
    def __init__(self, model: Model) -> None:
        self.model, self.predictor = model, Predictor(model)
        supervised_names = REGRESSOR_METHODS if model.classes is None else CLASSIFIER_METHODS
        self.names = ONE_CLASS_METHODS if model.loss.name == ONE_CLASS_LOSS_NAME else supervised_names
        self._has_output_axis = model.n_outputs > 1 or isinstance(model.provenance.parameters.get("quantile"), list)

    def get_method(self, name: str, coverage: float = 0.9) -> InferenceFunction:
        if name not in self.names:
            raise ValueError(f"method must be one of {list(self.names)} for this model; got {name!r}")
        return partial(self.predict_interval, coverage=coverage) if name == "predict_interval" else getattr(self, name)

    def compute_records(self, names: Sequence[str], coverage: float, X: np.ndarray) -> np.ndarray:
        """Return a structured array with a field for each method, which holds one value or a vector."""
        results = [self.get_method(name, coverage)(X) for name in names]
        results = [array.reshape(len(X), -1) if array.ndim > 2 else array for array in results]
        records = np.empty(
            len(X), [(name, array.dtype, array.shape[1:]) for name, array in zip(names, results, strict=True)]
        )
        for name, array in zip(names, results, strict=True):
            records[name] = array
        return records

    def list_column_labels(self, name: str) -> Sequence | None:
        """Return the labels of a method's field in `compute_records`, or None for one value."""
        model = self.model
        outputs = (model.target_names or model.levels) if model.classes is None else model.classes.tolist()
        has_outputs = bool(model.target_names) if name in ("predict_interval", "predict_std") else self._has_output_axis
        inner_labels = {
            "predict_interval": ["lower", "upper"],
            "predict_contributions": list_contribution_names(model),
            "predict_gradient": [get_feature_name(model, feature) for feature in range(model.schema.n_features)],
        }.get(name)
        if inner_labels:
            return (
                [f"{output}_{label}" for output in outputs for label in inner_labels] if has_outputs else inner_labels
            )
        is_label = name == "predict" and model.classes is not None
        return outputs if name.endswith("proba") or (has_outputs and not is_label) else None

    def _select_outputs(self, results: np.ndarray) -> np.ndarray:
        """Drop the output axis of a single output, unless `quantile` is a list."""
        return results if self._has_output_axis else results[:, 0]

    def _select_targets(self, results: np.ndarray) -> np.ndarray:
        return results if self.model.target_names else results[:, 0]

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        return self._select_outputs(self.predictor.compute_scores(X))

    def predict(self, X: np.ndarray) -> np.ndarray:
        scores, classes = self.decision_function(X), self.model.classes
        if self.model.loss.name == ONE_CLASS_LOSS_NAME:
            return np.where(scores < 0, -1, 1)
        if classes is None:
            return scores
        return classes[(scores > 0).view(np.uint8) if scores.ndim == 1 else scores.argmax(axis=1)]

    def score_samples(self, X: np.ndarray) -> np.ndarray:
        return self.predictor.compute_region_scores(X).scores[0]

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        return compute_probabilities(self.predictor.compute_scores(X))

    def predict_log_proba(self, X: np.ndarray) -> np.ndarray:
        return compute_log_softmax(self.predictor.compute_scores(X))

    def predict_interval(self, X: np.ndarray, coverage: float) -> np.ndarray:
        return self._select_targets(self.predictor.compute_intervals(X, coverage))

    def predict_std(self, X: np.ndarray) -> np.ndarray:
        return self._select_targets(self.predictor.compute_standard_deviations(X)[1])

    def predict_with_std(self, X: np.ndarray) -> np.ndarray:
        """Return the columns of the predictions and then of their standard deviations, for `split_std`."""
        return np.hstack(self.predictor.compute_standard_deviations(X))

    def split_std(self, results: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, deviations = (part.copy() for part in np.hsplit(results, [self.model.n_outputs]))
        return self._select_outputs(values), self._select_targets(deviations)

    def predict_gradient(self, X: np.ndarray) -> np.ndarray:
        from streamsvm.model.gradient import compute_gradients  # deferred, to shorten a server's start-up

        return self._select_outputs(compute_gradients(self.predictor, X))

    @cached_property
    def _explainer(self) -> ContributionExplainer:
        return ContributionExplainer(self.predictor)

    def predict_contributions(self, X: np.ndarray) -> np.ndarray:
        return self._select_outputs(self._explainer.compute_contributions(X))
