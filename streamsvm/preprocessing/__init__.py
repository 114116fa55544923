"""Profiling the data, and fitting what is shared by all regions."""
