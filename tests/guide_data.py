"""Small input files for the three jobs of docs/guide.md. As a script, it writes them to the working directory."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from streamsvm.datasets import write_thesis_data

EVENT_FILE_COUNT, EVENT_FEATURE_COUNT, OCCUPATION_COUNT = 6, 18, 400


def write_survey(row_count=6500):
    rng = np.random.default_rng(0)
    occupation_effects = rng.normal(0, 0.3, OCCUPATION_COUNT)
    age, hours = rng.integers(18, 70, row_count), rng.normal(36, 9, row_count).clip(4, 70).round()
    rent = rng.lognormal(6.5, 0.4, row_count)
    occupation, education, region = (rng.integers(count, size=row_count) for count in (OCCUPATION_COUNT, 4, 16))
    log_income = (
        10 + occupation_effects[occupation] + 0.15 * education * np.tanh((age - 18) / 15) - ((age - 50) / 45) ** 2
    )
    log_income += 0.7 * np.log(hours / 36) + 0.3 * np.log(rent / 700) + 0.01 * region
    income = np.exp(log_income + rng.normal(0, 0.15 + 0.05 * education)).round()

    def mask_randomly(values, missing_fraction):
        return pa.array(values, mask=rng.random(row_count) < missing_fraction)

    columns = {
        "id": np.arange(row_count) + 10**9,
        "weight": rng.lognormal(6.5, 0.5, row_count),
        "age": age,
        "hours": mask_randomly(hours, 0.05),
        "rent": mask_randomly(rent.round(), 0.2),
        "education": mask_randomly(np.array(["none", "school", "trade", "degree"])[education], 0.02),
        "occupation": [f"occupation {code}" for code in occupation],
        "region": np.array(list("ABCDEFGHIJKLMNOP"))[region],
        "income": mask_randomly(income, 0.15),
    }
    parquet.write_table(pa.table(columns), "survey.parquet")


def write_events(file_row_count=1000):
    rng = np.random.default_rng(1)
    Path("events").mkdir(exist_ok=True)
    for part in range(EVENT_FILE_COUNT):
        x = rng.normal(size=(EVENT_FEATURE_COUNT, file_row_count))
        log_odds = x[0] * x[1] + 2 * np.sin(2 * x[2]) + np.hypot(x[3], x[4]) + 0.5 * x[5:10].sum(axis=0) - 1.3
        columns = [(log_odds + rng.logistic(size=file_row_count) > 0).astype(int), *x.round(4)]
        with gzip.open(f"events/part-{part}.csv.gz", "wb", compresslevel=1) as stream:
            table = pa.table(columns, names=[str(index) for index in range(len(columns))])
            csv.write_csv(table, stream, csv.WriteOptions(include_header=False))


def write_measurements(row_count=1000):
    write_thesis_data("measured.h5", row_count, random_state=0)
    write_thesis_data("everything.h5", 50 * row_count, random_state=1)


if __name__ == "__main__":
    write_survey()
    write_events()
    write_measurements()
