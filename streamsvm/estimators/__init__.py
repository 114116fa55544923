"""The scikit-learn interface."""

from streamsvm.estimators.one_class import StreamOneClassSVM
from streamsvm.estimators.svm import StreamSVC, StreamSVR, load

__all__ = ["StreamOneClassSVM", "StreamSVC", "StreamSVR", "load"]
