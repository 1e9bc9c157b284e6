"""The scripts under examples/, and `compare`. The layers' example runs with the wheel's tests."""

import os
import shlex

import numpy as np
import pytest

import fmzoo
from fmzoo.cli import main
from support import ROOT, run_python

pytestmark = pytest.mark.slow


def run_example(name, *arguments):
    result = run_python(ROOT / "examples" / name, *arguments, env=os.environ | {"NO_GCE_CHECK": "true"})
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def test_movielens_from_its_files_to_recommendations(write, tmp_path):
    pairs = np.random.default_rng(0).permutation([(user, movie) for user in range(1, 81) for movie in range(1, 61)])[
        :3000
    ]
    stars = [1 + 3 * ((user + movie) % 2) + (user > 40) for user, movie in pairs]
    write("".join(f"{u}::{m}::{s}::978300760\n" for (u, m), s in zip(pairs, stars, strict=True)), "ratings.dat")
    write("".join(f"{user}::{'FM'[user % 2]}::{user % 7}::{user % 5}::0{user}\n" for user in range(1, 81)), "users.dat")
    write("".join(f"{movie}::Été {movie}::War|Drama\n" for movie in range(1, 61)).encode("latin-1"), "movies.dat")
    _, _, *lines = run_example("movielens.py", tmp_path, tmp_path / "run").splitlines()
    top = [(int(user), int(movie)) for _, user, _, movie, _ in map(str.split, lines)]
    assert len(top) == 6
    assert all((user + movie) % 2 and [user, movie] not in pairs.tolist() for user, movie in top)


def test_our_components_after_a_stock_example_gen(tmp_path):
    assert float(run_example("own_pipeline.py", tmp_path).split()[-1]) > 0.8


def test_compare_ends_with_a_command_that_pushes_the_best(clicks_file, tmp_path, capfd):
    assert main(["compare", str(clicks_file), "--label", "click", "--models", "linear,fm", "--out", str(tmp_path)]) == 0
    header, best, worst, *_, command = capfd.readouterr().out.splitlines()
    assert header.split()[0] == "AUC"
    assert [best.split()[0], worst.split()[0]] == ["fm", "linear"]
    assert not (tmp_path / "serving").exists()
    assert main(shlex.split(command)[1:]) == 0
    assert f"AUC {best.split()[1]}," in capfd.readouterr().out
    assert fmzoo.load(tmp_path).embeddings("item").shape[1] == 18
