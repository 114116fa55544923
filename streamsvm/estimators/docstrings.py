"""Docstring sections that several public classes, methods and functions share."""

from string import Template

_EXAMPLE = """\
Examples
--------
>>> import numpy as np
>>> from streamsvm import {estimator}
>>> X = np.linspace(-1, 1, 100).reshape(-1, 1)
>>> y = {target}
>>> model = {estimator}().fit(X, y)"""

_SECTIONS = {
    "classifier_example": _EXAMPLE.format(estimator="StreamSVC", target='np.where(X[:, 0] > 0, "high", "low")'),
    "regressor_example": _EXAMPLE.format(estimator="StreamSVR", target="2 * X[:, 0]"),
    "outlier_example": """\
Examples
--------
>>> import numpy as np
>>> from streamsvm import StreamOneClassSVM
>>> X = np.random.default_rng(0).normal(size=(200, 2))
>>> model = StreamOneClassSVM().fit(X)""",
    "X": """\
X : array-like, sparse array, DataFrame, Dataset, source, path, URL, glob pattern or list of paths
    The features, which may have missing values. Text is categorical, and an unseen category counts as missing. If
    both the model and `X` have feature names, columns are matched by name and other columns are ignored.""",
    "y": """\
y : array-like of shape (n_rows,) or (n_rows, n_targets), str or list of str, default=None
    The target, or the name of its column. A source supplies its own target, and a file is scored on the column that
    the model was trained on. Class labels are text, Booleans or integers. `StreamSVR` with the squared error
    takes up to 256 targets, as a matrix, a frame or a list of column names.
sample_weight : array-like of shape (n_rows,) or str, default=None
    Row weights, or the name of their column. Rows of weight 0 are excluded. Only `StreamSVC` takes negative ones.""",
    "parameters": """\
effort : {"fast", "balanced", "best"}, default="balanced"
    Trades time against error, by bounding the work of the base model, the metric's training and the search.
base_model : "auto" or None, default="auto"
    "auto" fits boosted trees and a linear term, which the regions correct. None gives the purely local model, as do
    the kernels "linear" and "poly", ``selection="penalty"`` and any `scaling` but "learned".
kernel : str or list of str, default="auto"
    A kernel, or a list to select from. With ``scaling="learned"``, "auto" is "hyperbolic", or "rbf" for nearly
    noise-free data. Otherwise it selects from "matern12", "matern32" and "rbf". With r = ‖x − z‖₂:

    - "hyperbolic": exp(c − √(γ²r² + c²)), whose trained c moves it from "matern12" to "rbf"
    - "rbf": exp(−γr²)
    - "laplacian": exp(−γ‖x − z‖₁)
    - "matern12": exp(−γr)
    - "matern32": (1 + √3γr)·exp(−√3γr)
    - "linear": x·z
    - "poly": (γ x·z + coef0) to the power `degree`
C : "auto", float or list of float, default="auto"
    The weight of the loss in ``½‖f‖² + C·Σ wᵢ·Lᵢ``. A number fixes it, and a list is searched. Unless
    ``scaling=None``, a loss of residuals applies to the target divided by ``regions_["target_scale"]``.
gamma : "auto", "scale", float or list of float, default="auto"
    The kernel's γ, on the scaled features. A number fixes it, and a list is searched. "scale" fixes it at
    ``1 / (n_features * X.var())`` of the scaled features. With ``scaling="learned"``, a given γ is relative to
    coordinates that have a total variance of 1 in each region.
degree : int, default=3
    The degree of "poly", from 1 to 32.
coef0 : float, default=1.0
    The constant of "poly", which is 0 or more.
scaling : {"learned", "standard", None}, default="learned"
    "learned" trains a monotone warp of each feature and a metric. "standard" scales each to unit variance. None
    uses features and target as given, with no offset or calibration, so one region is exactly the minimiser above.
selection : {"validation", "penalty"}, default="validation"
    Compare candidates on held-out rows, or by training loss plus a penalty on ‖f‖. "penalty" leaves probabilities
    and quantiles uncalibrated.
regions : {"tree", "voronoi"} or list of dict, default="tree"
    "tree" splits along features, and "voronoi" halfway between centres. A list gives up to 256 boxes, which may
    overlap: ``[{"age": (None, 40)}, {"age": (30, None)}]``. A box with too many rows is split further, and a point
    in no box belongs to the nearest.
region_size : "auto" or int, default="auto"
    The maximum number of distinct rows that a region owns. The row count, or more, gives one global SVM.
overlap : "auto" or float, default="auto"
    The number of neighbouring rows that a region also trains on, relative to the number it owns, from 0 to 16.
blend : {"smooth", "average"}, default="smooth"
    Whether the weights of overlapping regions decay smoothly or are equal.
n_partitions : int, default=1
    The number of randomised partitions to average, up to 64. Time and model size grow in proportion.
monotonic_cst : list, dict or None, default=None
    For each feature, 1 if the prediction must be non-decreasing in it, -1 if non-increasing, and otherwise 0. A dict
    takes names or positions. For two classes it constrains the probability of ``classes_[1]``; more classes are an
    error. A constrained feature is numeric and enters only the base model, which is therefore required.
$run_parameters""",
    "run_parameters": """\
categorical_features : "from_dtype", None or list, default="from_dtype"
    The numeric features that are categorical: those with a categorical dtype, none, or a list of names, indices
    or Booleans.
periodic_features : dict or None, default=None
    The period of each feature that is an angle or a cycle, by name or position: ``{"hour": 24}``.
coordinates : "auto", None or a pair, default="auto"
    The names or positions of the longitude and the latitude in degrees, which are then encoded as a point on the
    sphere. With ``scaling="learned"``, "auto" takes the features in the CF units degrees_east and degrees_north.
tol : float, default=0.001
    The relative duality gap that each region's solution must reach. `fit` warns if one does not.
memory_budget : int, str or None, default=None
    Bytes, or a size such as "2GB" or "512MiB", for all processes of a fit together. None uses a fraction of the
    free memory. It does not change the model.
n_jobs : int or None, default=None
    The maximum number of cores for training and prediction. None and -1 mean all. It does not change the model.
executor : dask.distributed.Client, concurrent.futures.Executor or None, default=None
    The executor that trains the regions, and with a shared `work_dir` runs most other stages. It does not change
    the model.
work_dir : path or None, default=None
    A directory for checkpoints, so that the same call resumes an interrupted fit. It also stores the rows for
    `partial_fit`. It does not change the model.
random_state : int, numpy.random.RandomState or None, default=0
    The random seed. Resuming requires an integer.
verbose : "auto" or bool, default="auto"
    "auto" shows progress bars in a terminal or notebook, True also writes lines to a log, and False is silent.""",
    "attributes": """\
loss_ : str
    The loss that the model was trained with.
validation_score_ : float
    An estimate of the mean loss on new rows, or NaN if no rows were held out.
n_features_in_ : int
    The number of features.
feature_names_in_ : ndarray of shape (n_features_in_,)
    The feature names, if the training data has them.
feature_importances_ : ndarray of shape (n_features_in_,)
    The change in prediction when each feature is resampled, normalised to sum to 1.
provenance_ : dict
    The training data's hash and size, the parameters and the version of streamsvm.
regions_ : structured ndarray of shape (n_regions,)
    Each region's row counts, hyperparameters and duality gap.

Notes
-----
Neither `save` nor the pickle of a fitted model stores `memory_budget`, `n_jobs`, `executor` or `work_dir`.""",
}
_SECTIONS["parameters"] = Template(_SECTIONS["parameters"]).substitute(_SECTIONS)


def expand_docstring[T](documented: T) -> T:
    """Replace each `$name` in a docstring with the shared section of that name."""
    documented.__doc__ = Template(documented.__doc__ or "").substitute(_SECTIONS)
    return documented
