"""The experiments of F. Dumpert's thesis (Bayreuth, 2020). Each prints a table and can draw a plot.

Section 5.4 is thirteen_million.py, and section 5.5 is accuracy.py susy.
"""

from measure import run_subcommand
from thesis import border, contamination, curve, growth

if __name__ == "__main__":
    run_subcommand(__doc__, [contamination, border, curve, growth])
