"""Accuracy beyond the error on real tables: smooth functions, intervals, updates and specialised jobs."""

import warnings

from checks import intervals, jobs, random_tables, smooth, susy, updates
from measure import run_subcommand

if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*counts as missing")  # a test row may have an unseen category
    run_subcommand(__doc__, [smooth, intervals, updates, random_tables, jobs, susy])
