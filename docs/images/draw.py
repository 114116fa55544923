"""Draw the plots of how-it-works.md and guide.md beside this file."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from streamsvm import StreamSVC, StreamSVR, diagnostics
from streamsvm.datasets import make_curved_border


def save_figure(figure: plt.Figure, name: str) -> None:
    figure.savefig(Path(__file__).with_name(name), dpi=90)


def draw_partitions() -> None:
    X, y = make_curved_border(12_000)
    figure, axes = plt.subplots(1, 2, figsize=(10, 3.9), layout="constrained")
    for ax, kind in zip(axes, ["tree", "voronoi"], strict=True):
        diagnostics.plot_regions(StreamSVC(regions=kind, region_size=600).fit(X, y), X, y, ax=ax)
        ax.set_title(f'regions="{kind}"', loc="left")
    save_figure(figure, "partitions.png")


def draw_blending() -> None:
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (2000, 1))
    y = np.sin(X[:, 0]) + 4 * (X[:, 0] > 6) + rng.normal(0, 0.1 + 0.03 * X[:, 0])
    model = StreamSVR("pinball", quantile=[0.05, 0.5, 0.95], base_model=None, region_size=450, overlap=0.5).fit(X, y)
    figure, (top, bottom) = plt.subplots(2, sharex=True, figsize=(10, 5), height_ratios=[2, 1], layout="constrained")
    diagnostics.plot_regions(model, X, y, ax=top).set_xlabel("")
    top.legend(loc="upper left")
    x = np.linspace(0, 10, 2000)
    bottom.plot(x, model.region_weights(x[:, None]).toarray())
    bottom.set(xlabel="x0", ylabel="each region's weight")
    bottom.spines[["top", "right"]].set_visible(False)
    save_figure(figure, "blending.png")


def draw_diagnostics() -> None:
    model = StreamSVC().fit(*make_curved_border(20_000, noise=0.1))
    X, y = make_curved_border(20_000, random_state=1, noise=0.1)
    figure, axes = plt.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
    plots = diagnostics.plot_roc, diagnostics.plot_calibration, diagnostics.plot_region_errors
    for ax, plot in zip(axes, plots, strict=True):
        plot(model, X, y, ax=ax)
    save_figure(figure, "diagnosis.png")


if __name__ == "__main__":
    draw_partitions()
    draw_blending()
    draw_diagnostics()
