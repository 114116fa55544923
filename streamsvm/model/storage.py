"""Saving and loading a fitted model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from streamsvm.model.fitted_model import Model
from streamsvm.model.model_file import read_model, write_model
from streamsvm.model.serialization import deserialize_model, serialize_model


@contextmanager
def report_invalid_model(name: str | os.PathLike) -> Iterator[None]:
    """Convert the errors that malformed file contents cause to one ValueError that names the file."""
    try:
        yield
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a valid model: {error}") from error


def save_model(model: Model, path: str | os.PathLike) -> None:
    write_model(path, serialize_model(model))


def load_model(path: str | os.PathLike) -> Model:
    contents = read_model(path)
    with report_invalid_model(path):
        return deserialize_model(contents)
