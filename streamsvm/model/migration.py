"""Converting the contents of a format-1 model file to the present format."""

import numpy as np

from streamsvm.model.base_model import make_empty_base_model
from streamsvm.model.combination import count_outputs
from streamsvm.model.model_file import ModelFileContents


def migrate_contents(contents: ModelFileContents) -> ModelFileContents:
    """A format-1 model has no base model and no intervals, and its regions give the final scores."""
    if contents.format_version > 1:
        return contents
    description = contents.description
    loss_name, classes = description["loss"], description["classes"]
    output_count = count_outputs(0 if classes is None else len(classes["labels"]), description["levels"])
    additions = {
        "link": "identity" if classes is None else "logit" if loss_name == "logistic" else "margin",
        "error_degree": 2 if loss_name in ("squared_error", "expectile") else 1,
        "minimum": None,
        "target_spread": 0.0,
        "region_weight": 1.0,
        "log_probability_weight": 0.0,
    }
    arrays = make_empty_base_model(output_count).name_arrays("base") | make_empty_base_model(1).name_arrays("noise")
    arrays |= {"residuals": np.empty(0), "probability_scales": np.empty(0), "intercepts": np.zeros(output_count)}
    return ModelFileContents(description | additions, arrays | dict(contents.arrays), contents.blobs, 2)
