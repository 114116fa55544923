"""Train from a generated HDF5 file, save and load the model, and score it on new rows."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from sklearn.metrics import r2_score, root_mean_squared_error

from streamsvm import StreamSVR, load
from streamsvm.datasets import make_thesis_data, thesis_truth, write_thesis_data

TEST_ROWS = 20_000
TEST_SEED = 2020


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300_000, help="training rows (default: %(default)s)")
    n_rows = parser.parse_args().rows

    with TemporaryDirectory() as directory:
        data_path, model_path = Path(directory, "train.h5"), Path(directory, "model.h5")
        print(f"Writing {n_rows:,} rows of 15 features, with Cauchy noise on the target.")
        write_thesis_data(data_path, n_rows)

        print("Training a median regression in 1 GiB. The first run also compiles the solver.", flush=True)
        start_time = time.perf_counter()
        StreamSVR(loss="pinball", memory_budget="1GiB").fit(data_path).save(model_path)
        model = load(model_path)
        print(f"Trained {len(model.regions_):,} local SVMs in {time.perf_counter() - start_time:.1f} s.")

        X, _ = make_thesis_data(TEST_ROWS, random_state=TEST_SEED)
        truth, prediction = thesis_truth(X), model.predict(X)

    print(f"Accuracy on {TEST_ROWS:,} new rows, against the noise-free function:")
    print(f"  RMSE {root_mean_squared_error(truth, prediction):.3f} (its standard deviation is {truth.std():.1f})")
    print(f"  R²   {r2_score(truth, prediction):.5f}")


if __name__ == "__main__":
    main()
