"""Losses and the solver for one region."""
