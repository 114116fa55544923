"""Writing the results of a plain function as `predict_to` writes a model's."""

import numpy as np

from streamsvm.serving.outputs import ResultField, write_predictions


def write_function_results(source, path, function, column_labels=None, **options):
    def compute_records(X):
        results = function(X)
        records = np.empty(len(X), [("result", results.dtype, results.shape[1:])])
        records["result"] = results
        return records

    write_predictions(source, path, compute_records, [ResultField("result", "prediction", column_labels)], **options)
