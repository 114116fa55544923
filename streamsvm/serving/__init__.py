"""Prediction from a fitted model, without scikit-learn."""

from streamsvm.serving.model_predictor import ModelPredictor, load_predictor

__all__ = ["ModelPredictor", "load_predictor"]
