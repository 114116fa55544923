"""Helpers shared by all plots. matplotlib is imported lazily."""

from typing import TYPE_CHECKING, Any

import numpy as np

from streamsvm._utils.optional_imports import import_optional

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURE_SIZE = (6.0, 4.4)  # inches
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for user-supplied strings


def get_or_create_axes(ax: Axes | None) -> Axes:
    return ax or import_optional("matplotlib.pyplot", "Plotting").subplots(figsize=FIGURE_SIZE, layout="constrained")[1]


def escape_control_characters(text: object) -> str:
    """Escape non-printable characters, which would corrupt a line, a terminal or an SVG file."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def truncate_text(text: object, width: int = 28) -> str:
    text = escape_control_characters(text)
    return text if len(text) <= width else f"{text[: width // 2]}…{text[len(text) - (width - 1) // 2 :]}"


def label_axes(ax: Axes, title: str, x: str, y: str) -> Axes:
    ax.set_title(title, loc="left", fontsize=11, **LITERAL_TEXT)
    ax.set_xlabel(x, **LITERAL_TEXT)
    ax.set_ylabel(y, **LITERAL_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def compute_robust_range(values: np.ndarray) -> tuple[float, float]:
    """Return axis limits that span `values`, excluding outliers far beyond the 2% and 98% quantiles."""
    values = values[np.isfinite(values)].astype(np.float64)
    if not len(values):
        return -1.0, 1.0
    low, high = np.quantile(values, [0.02, 0.98])
    if low < high:
        values = values[(values >= low - (high - low) / 2) & (values <= high + (high - low) / 2)]
    low, high = float(values.min()), float(values.max())
    margin = 0.02 * (high - low) or 0.02 * abs(low) or 1.0
    return low - margin, high + margin
