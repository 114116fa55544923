"""Progress with a time estimate: bars on a terminal or in a notebook, and plain lines in a log."""

import sys
from typing import Any

from tqdm import tqdm


class _LineProgress(tqdm):
    """One line for each update, for logs, which cannot redraw."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.n > self.initial:
            print(self, file=sys.stderr, flush=True)
        return False

    def close(self) -> None:
        if not self.disable and self.n > self.last_print_n:
            self.display()
        self.leave, self.initial = False, self.n  # so that tqdm adds neither a repeat nor an empty line
        super().close()


def create_progress_bar(stage: str, total: int, verbose: Any, unit: str = "rows", done: int = 0) -> tqdm:
    """`verbose="auto"` shows bars only in an interactive session, once a stage has taken a second.

    The initial count `done` is excluded from the rate estimate.
    """
    verbose = verbose if verbose == "auto" else verbose > 0  # as in LightGBM, a negative value is silent
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    options = {"desc": stage, "total": total, "unit": f" {unit}", "unit_scale": total > 9999, "smoothing": 0.1}
    if verbose == "auto" or not verbose or is_interactive:
        return tqdm(disable=not (verbose and is_interactive), delay=float(verbose == "auto"), initial=done, **options)
    line_format = "{desc}: {percentage:.0f}% of {total_fmt}{unit}, {elapsed} so far, {remaining} left"
    return _LineProgress(bar_format=line_format, mininterval=10, maxinterval=60, initial=done, **options)
