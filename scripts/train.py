"""Train on a file and save the model. After an interruption, the same command resumes.

A starting point for a training job of your own: copy it and change it.
"""

import argparse
from pathlib import Path

from streamsvm import StreamSVC, StreamSVR, open_source

ESTIMATORS = {"classification": StreamSVC, "regression": StreamSVR}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=ESTIMATORS)
    parser.add_argument("data", type=Path, help="the training file")
    parser.add_argument("model", type=Path, help="the output model file")
    parser.add_argument("--target", default="y", help="the target's dataset or column (default: %(default)s)")
    parser.add_argument("--loss")
    parser.add_argument("--memory-budget", help="for all processes together, such as 2GB")
    parser.add_argument("--n-jobs", type=int, help="the maximum number of workers")
    parser.add_argument("--work-dir", type=Path, help="stores checkpoints (default: MODEL.work)")
    options = parser.parse_args()
    if options.model.resolve() == options.data.resolve():
        parser.error("the model would replace the training file")
    return options


def main() -> None:
    options = parse_options()
    work_dir = options.work_dir or Path(f"{options.model}.work")
    parameters = {
        name: value for name in ("loss", "memory_budget", "n_jobs") if (value := vars(options)[name]) is not None
    }

    model = ESTIMATORS[options.task](work_dir=work_dir, **parameters)
    model.fit(open_source(options.data, y=options.target))
    model.save(options.model)
    print(f"Saved {len(model.regions_):,} regions to {options.model}, which no longer needs {work_dir}.")


if __name__ == "__main__":
    main()
