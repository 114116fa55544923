"""The rows and parameters of the models in model/saved/format-2/work_dirs.tar.xz.

Release 0.2.0 wrote that file, with `python released_cases.py work_dirs.tar.xz`. It is frozen, so add no case
here and change no row.
"""

import pickle
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

from streamsvm import StreamOneClassSVM, StreamSVC, StreamSVR, load

OPTIONS = {"effort": "fast", "region_size": 120, "n_jobs": 1}
ESTIMATORS = {
    "mixed": StreamSVR(**OPTIONS),  # categories, missing values and weights
    "updated": StreamSVR(**OPTIONS),  # by two calls of partial_fit
    "duplicates": StreamSVR(**OPTIONS),
    "groups": StreamSVR(**OPTIONS),
    "classes": StreamSVC(class_weight={"low": 2.0}, **OPTIONS),
    "boxes": StreamSVR(regions=[{"a": (None, 0.5)}, {"a": (-0.5, None)}], n_partitions=2, **OPTIONS),
    "multi-output": StreamSVR(**OPTIONS),
    "poisson": StreamSVR("poisson", **OPTIONS),
    "quantiles": StreamSVR("pinball", quantile=[0.1, 0.5], scaling="standard", regions="voronoi", **OPTIONS),
    "sparse": StreamSVR(**OPTIONS),
    "one-class": StreamOneClassSVM(region_size=120, n_jobs=1),
}
ROW_COUNT = 400
METHODS = ("predict", "predict_proba", "decision_function", "predict_interval", "predict_contributions")


def make_arguments(case, row_count, seed):
    """Return the arguments of `fit`. RandomState's stream, unlike a Generator's, never changes."""
    rng = np.random.RandomState(seed)
    (a, b, noise), shops = rng.normal(size=(3, row_count)), rng.randint(12, size=row_count)
    if case == "duplicates":
        a, b, noise = a.round(), b.round(), noise.round()
    X = pd.DataFrame({"a": a, "b": np.where(b > 1, np.nan, b), "shop": [f"shop {code}" for code in shops]})
    y = np.sin(2 * a) + np.floor(b).clip(max=1) + shops % 3 + 0.2 * noise
    if case == "sparse":
        words = (600 * rng.random_sample((row_count, 8)) ** 4).astype(int)
        X = sparse.csr_array((np.ones(words.size), (np.arange(words.size) // 8, words.ravel())), (row_count, 600))
        y = np.cos(words).sum(axis=1) + 0.2 * noise
    return {"X": X, "y": y} | {
        "mixed": {"sample_weight": rng.uniform(10, 50, row_count)},
        "groups": {"groups": 1000 * seed + np.arange(row_count) // 10},
        "classes": {"y": np.array(["low", "middle", "high"])[np.digitize(y, [0, 1.2])]},
        "multi-output": {"y": np.column_stack([y, 500 - 30 * a])},
        "poisson": {"y": rng.poisson(np.exp(y / 2))},
        "one-class": {"y": None},
    }.get(case, {})


def list_batches(case):
    """Return the arguments of `fit`, and then those of each `partial_fit`."""
    row_counts = [ROW_COUNT - 60, 20, 40] if case == "updated" else [ROW_COUNT]
    return [make_arguments(case, row_count, seed) for seed, row_count in enumerate(row_counts)]


def make_queries(case):
    X = make_arguments(case, 30, 99)["X"]
    return X if case == "sparse" else X.assign(a=X["a"] * np.geomspace(1, 5, 30))


def write_archive(path):
    with tempfile.TemporaryDirectory() as name, tarfile.open(path, "x:xz") as archive:
        root, results = Path(name), {}
        for case, model in ESTIMATORS.items():
            first, *updates = list_batches(case)
            model.set_params(work_dir=root / case).fit(**first)
            for update in updates:
                model.partial_fit(**update)
            model.save(root / case / "model")
            if case in ("mixed", "one-class"):
                (root / case / "pickle").write_bytes(pickle.dumps(model))
            for method in METHODS:
                with suppress(AttributeError, ValueError):
                    results[f"{case} {method}"] = getattr(model, method)(make_queries(case))
        for model_path in Path(__file__).parent.glob("model/saved/format-1/*.model"):
            if (model := load(model_path)).n_features_in_ == 3:
                results[f"format 1 {model_path.stem}"] = model.predict_contributions(np.eye(3))
        np.savez(root / "expected.npz", **results)
        for file in sorted(filter(Path.is_file, root.rglob("*"))):
            archive.add(file, file.relative_to(root))


if __name__ == "__main__":
    write_archive(sys.argv[1])
