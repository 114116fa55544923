"""Exact kernel SVMs on files far larger than memory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streamsvm.version import __version__

if TYPE_CHECKING:
    from streamsvm.estimators import StreamOneClassSVM, StreamSVC, StreamSVR, load
    from streamsvm.io import open_source
    from streamsvm.serving import load_predictor

__all__ = ["StreamOneClassSVM", "StreamSVC", "StreamSVR", "__version__", "load", "load_predictor", "open_source"]

_EXPORTING_MODULES = {
    "StreamOneClassSVM": "estimators",
    "StreamSVC": "estimators",
    "StreamSVR": "estimators",
    "load": "estimators",
    "load_predictor": "serving",
    "open_source": "io",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that a training worker never loads scikit-learn."""
    if name in _EXPORTING_MODULES:
        return getattr(import_module(f"streamsvm.{_EXPORTING_MODULES[name]}"), name)
    if name in ("datasets", "diagnostics"):
        return import_module(f"streamsvm.{name}")
    raise AttributeError(f"module 'streamsvm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
