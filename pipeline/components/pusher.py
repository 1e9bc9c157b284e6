"""Pusher: atomically publishes a blessed model as the next version.

TFX's standard executor can expose a partly copied version, and skips a push in the same second as the previous one.
"""

import posixpath

from tfx.components.util import model_utils
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Model, ModelBlessing, PushedModel
from tfx.utils import path_utils

from fmzoo.core import filesystem
from fmzoo.serving.metadata import EVALUATION_FILES
from fmzoo.serving.publishing import prune_versions, push_version


@component
def Pusher(
    model: InputArtifact[Model],
    model_blessing: InputArtifact[ModelBlessing],
    pushed_model: OutputArtifact[PushedModel],
    serving_folder: Parameter[str],
    run_directory: Parameter[str] = "",
    keep_versions: Parameter[int] = 0,
) -> None:
    """Pushes `model` if it is blessed.

    Args:
        model: The Trainer's output.
        model_blessing: The Evaluator's output, whose metadata files become part of the version.
        pushed_model: It gets the properties `pushed`, `pushed_destination` and `pushed_version`.
        serving_folder: The directory of the numbered versions.
        run_directory: Where the highest version number is stored, so that a deleted version's number is not reused.
        keep_versions: If positive, a push deletes all but the latest `keep_versions` versions.
    """
    is_blessed = model_utils.is_model_blessed(model_blessing)
    pushed_model.set_int_custom_property("pushed", int(is_blessed))
    if is_blessed:
        export_directory = path_utils.serving_model_dir(model.uri)
        contents = {export_directory: filesystem.list_files(export_directory), model_blessing.uri: EVALUATION_FILES}
        version = push_version(contents, serving_folder, run_directory)
        pushed_model.set_string_custom_property("pushed_destination", version)
        pushed_model.set_string_custom_property("pushed_version", posixpath.basename(version))
        if keep_versions:
            prune_versions(serving_folder, run_directory, keep_versions)
