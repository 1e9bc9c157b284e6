"""Importing TensorFlow Transform must not switch the models to Keras 2."""

import pytest

from support import run_python


@pytest.mark.parametrize("imports", ["fmzoo.models, tensorflow_transform", "tensorflow_transform, fmzoo.models"])
def test_models_stay_on_keras_3_with_tensorflow_transform(imports):
    build = "fmzoo.models.DeepFM(rows=4, fields=2)"
    result = run_python(
        "-c", f"import {imports}, keras; print(keras.__version__[0], {build}(keras.ops.ones((3, 2))).shape)"
    )
    assert result.stdout.splitlines()[-1] == "3 (3, 1)"
