"""The logger that records each stage of a fit and each choice that it makes, at level INFO, and warnings."""

import logging
import os
import warnings
from pathlib import Path

logger = logging.getLogger("streamsvm")


def warn_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Attribute the warning to the first line outside this package."""
    warnings.warn(message, category, skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",))
