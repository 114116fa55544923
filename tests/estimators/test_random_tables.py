"""On any mix of plain columns, the default model is never far worse than histogram boosting or a constant."""

import pytest
from random_tables import make_table, measure_errors


@pytest.mark.parametrize("seed", range(24))
def test_default_model_is_not_far_worse_than_boosting_or_a_constant(seed):
    table = make_table(seed, max_row_count=2000)
    errors = measure_errors(table, n_jobs=1)
    assert errors.streamsvm <= 1.5 * errors.boosting, table.description
    assert errors.streamsvm <= 1.1 * errors.constant, table.description
