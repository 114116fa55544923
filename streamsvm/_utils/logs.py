"""The logger that records each stage of a fit and each choice that it makes, at level INFO."""

import logging

logger = logging.getLogger("streamsvm")
