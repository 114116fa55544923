"""Memory planning, workers and checkpoints."""
