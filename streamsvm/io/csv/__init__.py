"""CSV files. DuckDB detects the dialect and splits the rows; this package finds the header and converts the cells."""

from streamsvm.io.csv.table import open_csv_tables

__all__ = ["open_csv_tables"]
