"""Primitives that any package may import."""
