"""The hyperparameter search and the calibration."""
