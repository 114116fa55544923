"""Plot error against fit time, as ratios to LightGBM, from the --json file of tables.py."""

import argparse
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator
from matplotlib.transforms import Bbox
from results import Key, Measurement, compute_ratios, read_results

from streamsvm.diagnostics.figures import BLUE, GREY, ORANGE, label_axes

DEFAULT_OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "images" / "error-against-time.png"
SUITE_STYLES = {"large": (BLUE, "o"), "raw": (ORANGE, "s"), "extra": (GREY, "^"), "forward": (GREY, "D")}
LABEL_OFFSETS = [(x, y) for y in (0, 9, -9, 18, -18, 27, -27) for x in (7, -7)]  # in points

type Point = tuple[float, float]


def collect_points(results: dict[Key, Measurement], suite: str, row_limit: int | None) -> list[tuple[str, Point]]:
    """Return the tables on which streamsvm's defaults and LightGBM both finished."""
    points = []
    for key, measurement in results.items():
        if key == Key(suite, key.table, "streamsvm", key.seed, row_limit):
            ratios = compute_ratios(measurement, results.get(key._replace(method="LightGBM")))
            if ratios.error is not None:
                points.append((key.table, (ratios.fit_time, ratios.error)))
    return points


def label_points(axes: Axes, points: list[tuple[str, Point]]) -> None:
    """Put each label at the first offset where it overlaps no marker and no earlier label, or else omit it."""
    axes.figure.draw_without_rendering()
    occupied = [Bbox([axes.transData.transform(point)] * 2).padded(4) for _, point in points]
    for name, point in points:
        for offset in LABEL_OFFSETS:
            style = {"ha": "left" if offset[0] > 0 else "right", "va": "center", "fontsize": 7.5}
            label = axes.annotate(name, point, offset, textcoords="offset points", **style)
            if not (extent := label.get_window_extent()).count_overlaps(occupied):
                occupied.append(extent)
                break
            label.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("--output", type=Path, default=DEFAULT_OUTPUT_PATH)
    parser.add_argument("--suites", nargs="+", choices=SUITE_STYLES, default=["large", "raw"])
    parser.add_argument("--rows", type=int, help="plot the runs with this --rows")
    options = parser.parse_args()
    results = read_results(options.json)
    points = {suite: found for suite in options.suites if (found := collect_points(results, suite, options.rows))}
    if not points:
        raise SystemExit(f"{options.json} has no table of {options.suites} on which streamsvm and LightGBM finished.")

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="0.7", linewidth=1, zorder=0)
    axes.axvline(1, color="0.7", linewidth=1, zorder=0)
    for suite, suite_points in points.items():
        colour, marker = SUITE_STYLES[suite]
        coordinates = zip(*(point for _, point in suite_points), strict=True)
        axes.loglog(*coordinates, marker, color=colour, markersize=5, label=f"{suite} tables")
    axes.margins(0.15, 0.08)
    for axis, locator in (axes.xaxis, LogLocator(subs=(1, 2, 5))), (axes.yaxis, MaxNLocator(steps=[1, 2, 5])):
        axis.set(major_locator=locator, major_formatter="{x:g}×", minor_formatter="")
    title = "streamsvm's defaults beside LightGBM: lower left is better"
    label_axes(axes, title, "fit time / LightGBM's", "error / LightGBM's").legend()
    label_points(axes, [point for suite_points in points.values() for point in suite_points])
    figure.savefig(options.output, dpi=130)


if __name__ == "__main__":
    main()
