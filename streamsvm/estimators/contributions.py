"""The estimators' `predict_contributions`."""

from typing import Any

from streamsvm.estimators.docstrings import expand_docstring
from streamsvm.serving.inference import InferenceMixin


class ContributionsMixin(InferenceMixin):
    @expand_docstring
    def predict_contributions(self, X: Any) -> Any:
        """Split each prediction into a contribution of each feature and a base value. This method is thread-safe.

        The contributions estimate Shapley values, and are exact for an additive model. Each has a mean of zero over
        up to 256 background rows, and the base value is the mean prediction for those rows.

        Parameters
        ----------
        $X

        Returns
        -------
        ndarray of shape (n_rows, n_features + 1) or (n_rows, n_outputs, n_features + 1)
            The last column is the base value. The sum over the last axis is `decision_function` where there is one,
            the logarithm of `predict` for a loss with a log link, and otherwise `predict`. A model of wide sparse rows
            returns a sparse array, or a list with one for each output.

        $regressor_example
        >>> contributions = model.predict_contributions([[0.5]])
        >>> contributions.shape, round(float(contributions.sum()), 1)
        ((1, 2), 1.0)
        """
        return self._predict_contributions(X)
