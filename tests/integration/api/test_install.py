"""The package as users install it, outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest

from fmzoo.core.registry import LABELLED_MODELS
from small_models import build_randomized_model, make_inputs
from support import ROOT

UV = os.environ.get("UV") or shutil.which("uv") or ROOT / ".tools" / "bin" / "uv"
SOURCES = (".py", ".pyi", ".html")
PACKAGES = ["analysis", "api", "core", "models", "pipeline", "serving", "tables", "transform"]


def run_command(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@contextmanager
def create_environment(directory, python, *requirements):
    """Yields the directory of its programs."""
    run_command(UV, "venv", "--python", python, "env", cwd=directory)
    run_command(UV, "pip", "install", "--python", "env", *requirements, cwd=directory)
    yield directory / "env" / "bin"
    shutil.rmtree(directory / "env")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The sources as they are now, committed."""
    directory = tmp_path_factory.mktemp("repository")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, directory / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    run_command("git", "init", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    run_command(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-m",
        "All",
        cwd=directory,
    )
    return directory


@pytest.fixture(scope="module")
def wheel(repository):
    run_command(UV, "build", "--wheel", "--python", sys.executable, cwd=repository)
    return next((repository / "dist").glob("*.whl"))


def test_the_wheel_holds_every_source_file(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = sorted(archive.read(name) for name in archive.namelist() if name.endswith(SOURCES))
    files = [path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.suffix in SOURCES]
    assert packed == sorted(path.read_bytes() for path in files)


@pytest.mark.slow
def test_the_demo_runs_from_a_git_url(repository, tmp_path):
    with create_environment(tmp_path, sys.executable, f"fmzoo[pipeline] @ git+{repository.as_uri()}") as programs:
        output = run_command(programs / "fmzoo", "demo", cwd=tmp_path)
    prediction_lines = output.partition("Predictions, fetched")[2].splitlines()[2:6]
    predictions = {float(line.split()[-1]) for line in prediction_lines}
    assert len(predictions) == 4
    assert all(0 < prediction < 1 for prediction in predictions)
    assert output.partition("for jazz-fan-3:")[2].splitlines()[0].count("jazz-") >= 4


@pytest.fixture(scope="module")
def newest_keras(wheel, tmp_path_factory):
    """The Python of an environment with the newest Keras, its three back ends, and no TFX."""
    # PyPI's PyTorch brings gigabytes of CUDA. pip's setting, which uv does not read, may point to a CPU build.
    link_options = [f"--find-links={url}" for url in os.environ.get("PIP_FIND_LINKS", "").split()]
    requirements = [wheel, "hypothesis", "pytest", "jax", "torch==2.13.0", *(link_options or ["--torch-backend=cpu"])]
    # The newest Keras no longer runs on Python 3.10.
    with create_environment(tmp_path_factory.mktemp("keras"), "3.11", *requirements) as programs:
        assert "tfx" not in run_command(UV, "pip", "freeze", "--python", programs / "python", cwd=programs)
        yield programs / "python"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])  # The unit tests run these files on TensorFlow.
def test_the_layers_and_their_example_run_from_the_wheel(backend, newest_keras, tmp_path):
    tests = [ROOT / "tests" / "models" / name for name in ("test_layers.py", "test_keras_compat.py")]
    options = ["-p", "no:cacheprovider", "--quiet"]
    # JAX compiles each operation for each new shape, and would spend most of its time optimizing them.
    variables = {"KERAS_BACKEND": backend, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    assert " passed" in run_command(newest_keras, "-m", "pytest", *options, *tests, cwd=tmp_path, **variables)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_every_saved_model_predicts_alike_on_the_newest_keras(backend, newest_keras, tmp_path):
    np.savez(tmp_path / "inputs.npz", **make_inputs())
    for name in LABELLED_MODELS:
        build_randomized_model(name).save(tmp_path / f"{name}.keras")
    script = f"""
import fmzoo.models, keras, numpy as np

for name in {LABELLED_MODELS}:
    np.save(name, keras.saving.load_model(name + ".keras").predict(dict(np.load("inputs.npz"))))
"""
    run_command(newest_keras, "-c", script, cwd=tmp_path, KERAS_BACKEND=backend)
    for name in LABELLED_MODELS:
        np.testing.assert_allclose(
            np.load(tmp_path / f"{name}.npy"), build_randomized_model(name)(make_inputs()), atol=1e-5
        )
