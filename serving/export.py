"""Writes a model and its Transform graph as one SavedModel that takes raw columns."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow_serving.apis import prediction_log_pb2

from fmzoo.models import FieldModel
from fmzoo.serving import signature_names
from fmzoo.serving.checks import AssetCheck, assert_input_shapes
from fmzoo.serving.input_names import InputNames
from fmzoo.serving.key_signatures import KeySignatureBuilder
from fmzoo.serving.lookup import HistoryLookup
from fmzoo.serving.metadata import TABLES_DIRECTORY, PredictionRanges, write_export_metadata
from fmzoo.serving.signatures import Signature, SignatureBuilder
from fmzoo.serving.tensors import make_missing_input, make_missing_inputs, to_proto
from fmzoo.tables.catalog import Catalog
from fmzoo.transform.graph import TransformGraph

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
# Those for online traffic.
WARM_UP_SIGNATURES = (
    signature_names.DEFAULT,
    signature_names.EXAMPLES,
    signature_names.RANK,
    signature_names.PREDICT_BY_KEY,
    signature_names.RECOMMEND,
    signature_names.RECOMMEND_FROM_HISTORY,
    signature_names.SIMILAR,
)


def export_saved_model(
    model: FieldModel,
    transform: TransformGraph,
    directory: Path,
    prediction_ranges: PredictionRanges | None = None,
    catalog: Catalog | None = None,
    selected_signatures: Collection[str] | None = None,
) -> None:
    """Writes the SavedModel, with its schema, term names and warm-up requests.

    Args:
        model: The trained model.
        transform: The graph that encoded its training data.
        directory: The output directory.
        prediction_ranges: The minimum and maximum to which a numeric label's prediction is clipped, if any.
        catalog: The side tables, items, seen items and histories to include, if any.
        selected_signatures: The names of the signatures to include, where the model has them; by default, all.
    """
    histories = HistoryLookup(catalog) if catalog and transform.schema.history else None
    builder = SignatureBuilder(model, transform, prediction_ranges or {}, histories)
    signatures = builder.build_signatures()
    if selected_signatures:
        signatures = {name: signature for name, signature in signatures.items() if name in selected_signatures}
    # Tracking the variables, and not the Keras model, leaves Keras out of the file.
    root = tf.Module()
    # `read_saved_weights` depends on these two attributes' names.
    root.weights = [weight.value for weight in model.network_weights]
    root.statistics = [weight.value for weight in model.statistics.weights] if model.statistics else []
    root.transform, root.histories = transform.saved_model, histories
    if transform.vocabulary_path.exists():
        root.vocabulary_check = AssetCheck(transform.vocabulary_path)
        root.vocabulary = root.vocabulary_check.asset
    if catalog and catalog.directory.exists():
        key_builder = KeySignatureBuilder(builder, catalog)
        root.tables, signatures = key_builder.state, signatures | key_builder.build_signatures()
        shutil.copytree(catalog.directory, directory / TABLES_DIRECTORY)
    input_names = {name: InputNames(signature.inputs) for name, signature in signatures.items()}
    functions = {
        name: _trace_signature(signature, input_names[name].placeholder_names) for name, signature in signatures.items()
    }
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(directory), functions, options)
    signature_defs = _patch_signature_defs(directory, signatures, input_names)
    source_field_indices = model.source_field_indices[model.statistics_field_count :]
    selection = model.selection.get_config() if model.selection else None
    term_names = builder.explainer.term_names if builder.explainer else []
    write_export_metadata(directory, builder.schema_json, term_names, source_field_indices, selection)
    _write_warm_up_requests(signature_defs, directory)


def _trace_signature(signature: Signature, placeholder_names: Mapping[str, str]) -> Any:
    """Returns the signature's concrete function, which takes its inputs by `placeholder_names` and checks them."""

    @tf.function(autograph=False)
    def call(**tensors: tf.Tensor) -> Mapping[str, tf.Tensor]:
        inputs = {
            name: tensors[placeholder_name]
            for name, placeholder_name in placeholder_names.items()
            if name not in signature.unused_inputs
        }
        shape = tf.shape(next(values for name, values in inputs.items() if name not in signature.optional_inputs))
        for name in sorted(signature.optional_inputs):  # The default of an omitted input has one row.
            inputs[name] = tf.tile(inputs[name], tf.where(tf.shape(inputs[name]) == 1, shape[:1], 1))
        return signature.function(assert_input_shapes(inputs, signature.max_rows))

    return call.get_concrete_function(**{placeholder_names[name]: spec for name, spec in signature.inputs.items()})


def _patch_signature_defs(
    directory: Path, signatures: Mapping[str, Signature], input_names: Mapping[str, InputNames]
) -> Mapping[str, Any]:
    """Sets the input names, method names and defaults in `saved_model.pb`, and returns its `SignatureDef`s."""
    path = directory / "saved_model.pb"
    saved_model = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    [meta_graph] = saved_model.meta_graphs
    for name, signature in signatures.items():
        input_names[name].restore_names(meta_graph, name)
        signature_def = meta_graph.signature_def[name]
        signature_def.method_name = signature.method_name  # TensorFlow always writes that of Predict.
        # Over gRPC, TF Serving lets a request omit an input that has a default.
        for key in signature.unused_inputs | signature.optional_inputs:
            signature_def.defaults[key].CopyFrom(to_proto(make_missing_input(signature_def.inputs[key], (1, 1))))
    path.write_bytes(saved_model.SerializeToString(deterministic=True))
    (directory / "fingerprint.pb").unlink(missing_ok=True)  # It is that of the unpatched file.
    return meta_graph.signature_def


def _write_warm_up_requests(signature_defs: Mapping[str, Any], directory: Path) -> None:
    """Writes a request for each of `WARM_UP_SIGNATURES`. All its values are missing, so it has no user's data."""
    with tf.io.TFRecordWriter(str(directory / WARM_UP_FILE)) as writer:
        for name in WARM_UP_SIGNATURES:
            if name in signature_defs:
                inputs = {key: to_proto(array) for key, array in make_missing_inputs(signature_defs[name]).items()}
                request = {"model_spec": {"signature_name": name}, "inputs": inputs}
                writer.write(prediction_log_pb2.PredictionLog(predict_log={"request": request}).SerializeToString())
