"""MovieLens 1M, from its three original files to recommendations.

Usage: python examples/movielens.py ML_1M_DIRECTORY OUT
"""

import sys
from pathlib import Path

import pandas as pd

import fmzoo

CONFIG = Path(__file__).with_name("movielens.yaml")


def main(directory: str, out: str) -> None:
    ratings, users, movies = (Path(directory, f"{name}.dat") for name in ("ratings", "users", "movies"))
    reading = {"config": CONFIG, "join": [users, movies]}
    run = fmzoo.train(ratings, out=out, **reading)
    print(f"Validation RMSE {run.metrics['rmse']:.3f}")

    visitors = pd.DataFrame({"user_id": [1, 2]})
    print(fmzoo.load(out).recommend(visitors, movies, exclude=ratings, top=3, **reading))


if __name__ == "__main__":
    main(*sys.argv[1:])
