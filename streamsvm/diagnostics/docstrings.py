"""Docstring sections that several diagnostics share."""

from string import Template

_SECTIONS = {
    "model": """\
model : StreamSVC or StreamSVR
    A fitted estimator.""",
    "rows": """\
X : array-like, data frame, source or path
    Labelled rows, as `score` accepts them. They are streamed once, in constant memory.
y, sample_weight : array-like or column name, optional
    The targets and row weights, unless `X` provides them.""",
    "features": """\
features : str, int or sequence of them, optional
    One or two numeric features, by name or index. By default, the two most important.""",
    "target": """\
target : str, optional
    The name of one target of a multi-output model. By default, the first.""",
    "evaluation_options": """\
by : str or int, optional
    A column of `X`, by name or index, for whose subgroups the error is computed. It need not be a feature. A column
    of over 30 distinct numbers or times is split at its deciles; of other columns, the 30 most frequent values are
    listed. It takes further passes over `X`.
coverage : "auto", float or None, default="auto"
    The coverage of the prediction intervals to evaluate. "auto" is 0.9 if the model has such intervals, and None
    skips them, which saves a second prediction of each row.""",
    "axes": """\
ax : matplotlib.axes.Axes, optional
    The axes to draw on. By default, those of a new figure.

Returns
-------
matplotlib.axes.Axes
    The axes that were drawn on.""",
    "classifier_example": """\
Examples
--------
>>> from streamsvm import StreamSVC, diagnostics
>>> from streamsvm.datasets import make_curved_border
>>> X, y = make_curved_border(300)
>>> model = StreamSVC().fit(X, y)""",
    "bound": """\
X : array-like, DataFrame, source or path, default=None
    The points at which to evaluate the bound. None gives one, much larger, bound for all points.

Returns
-------
float or ndarray of shape (n_rows,)
    The bound, in the units of `predict` for regression and of `decision_function` for classification.""",
    "robustness_notes": """\
Raises
------
ValueError
    If the theorem does not cover the model. A model whose base model predicts alone has no SVM, and so no bound.

Notes
-----
The theorem assumes bounded kernels, exact solutions and non-negative weights. It holds the encoder, regions, offsets,
base model, calibration, kernels, λ = 1/(2·C·weight) and the gate's value at each point fixed. It does not cover a new
`fit`, which tunes them again.

Examples
--------
>>> import numpy as np
>>> from streamsvm import StreamSVR, diagnostics
>>> X = np.linspace(-1, 1, 100).reshape(-1, 1)
>>> y = 2 * X[:, 0]
>>> model = StreamSVR("logistic", kernel="rbf", C=0.5, gamma=1, scaling=None).fit(X, y)""",
}


def expand_docstring[T](documented: T) -> T:
    """Replace each `$name` in a docstring with the shared section of that name."""
    documented.__doc__ = Template(documented.__doc__ or "").substitute(_SECTIONS)
    return documented
