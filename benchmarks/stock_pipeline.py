"""The same job on TFX's stock components, as its tutorials would write it: one epoch of a DeepFM.

Usage: python benchmarks/stock_pipeline.py CSV_DIRECTORY OUT
"""

import os
import sys

os.environ["NO_GCE_CHECK"] = "true"

import keras
import tensorflow as tf
import tensorflow_model_analysis as tfma
import tensorflow_transform as tft
from tfx import v1 as tfx
from tfx_bsl.public import tfxio

from fmzoo.models import MLP, FMLayer

BINS, DIM, HIDDEN, BATCH = 32, 16, (128, 128), 2048


def preprocessing_fn(inputs):
    outputs = {}
    for name, column in inputs.items():
        if isinstance(column, tf.SparseTensor):
            column = tf.SparseTensor(column.indices, column.values, [column.dense_shape[0], 1])
            column = tf.sparse.to_dense(column)
        column = tf.reshape(column, [-1])
        if name == "label":
            outputs[name] = column
        elif column.dtype == tf.string:
            outputs[name] = 1 + tft.compute_and_apply_vocabulary(column, frequency_threshold=2, vocab_filename=name)
        else:
            outputs[name] = tft.bucketize(column, BINS)
    return outputs


def run_fn(arguments):
    transform = tft.TFTransformOutput(arguments.transform_output)
    names = sorted(set(transform.transformed_feature_spec()) - {"label"})
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in names}
    rows = {name: 1 + (transform.vocabulary_size_by_name(name) if name[0] == "C" else BINS) for name in names}
    fields = keras.ops.stack([keras.layers.Embedding(rows[name], DIM + 1)(inputs[name]) for name in names], 1)
    vectors, weights = fields[..., :DIM], fields[..., DIM]
    score = keras.ops.sum(weights, 1, keepdims=True) + FMLayer()(vectors) + MLP(HIDDEN)(vectors)
    model = keras.Model(inputs, keras.ops.sigmoid(score))
    model.compile("adam", "binary_crossentropy")
    options = tfxio.TensorFlowDatasetOptions(batch_size=BATCH, label_key="label", num_epochs=1)
    schema = transform.transformed_metadata.schema
    model.fit(arguments.data_accessor.tf_dataset_factory(arguments.train_files, options, schema), verbose=0)

    root = tf.Module()
    root.weights = [weight.value for weight in model.weights]
    root.transform = transform.transform_features_layer()

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")])
    def serve_examples(examples):
        features = root.transform(tf.io.parse_example(examples, transform.raw_feature_spec()))
        return {"outputs": model({name: features[name] for name in names})}

    tf.saved_model.save(root, arguments.serving_model_dir, serve_examples)


def main(data, out):
    stock, proto = tfx.components, tfx.proto
    buckets = {"train": 9, "eval": 1}
    splits = [proto.SplitConfig.Split(name=name, hash_buckets=count) for name, count in buckets.items()]
    example_gen = stock.CsvExampleGen(data, output_config=proto.Output(split_config={"splits": splits}))
    examples = example_gen.outputs["examples"]
    statistics_gen = stock.StatisticsGen(examples)
    schema_gen = stock.SchemaGen(statistics_gen.outputs["statistics"])
    schema = schema_gen.outputs["schema"]
    validator = stock.ExampleValidator(statistics_gen.outputs["statistics"], schema)
    transform = stock.Transform(examples, schema, preprocessing_fn="stock_pipeline.preprocessing_fn")
    trainer = stock.Trainer(
        examples=transform.outputs["transformed_examples"],
        transform_graph=transform.outputs["transform_graph"],
        run_fn="stock_pipeline.run_fn",
    )
    floor = tfma.MetricThreshold(value_threshold={"lower_bound": {"value": 0.5}})
    evaluation = tfma.EvalConfig(
        model_specs=[{"label_key": "label", "model_type": "tf_generic"}],
        metrics_specs=[{"metrics": [tfma.MetricConfig(class_name="AUC", threshold=floor)]}],
        slicing_specs=[{}],
    )
    evaluator = stock.Evaluator(examples, trainer.outputs["model"], eval_config=evaluation)
    destination = proto.PushDestination(filesystem={"base_directory": f"{out}/serving"})
    pusher = stock.Pusher(trainer.outputs["model"], evaluator.outputs["blessing"], push_destination=destination)
    pipeline = tfx.dsl.Pipeline(
        "stock",
        pipeline_root=out,
        components=[
            example_gen,
            statistics_gen,
            schema_gen,
            validator,
            transform,
            trainer,
            evaluator,
            pusher,
        ],
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{out}/db"),
        beam_pipeline_args=["--runner=FnApiRunner", "--sdk_container_image=unused"],
    )
    tfx.orchestration.LocalDagRunner().run(pipeline)


if __name__ == "__main__":
    main(*sys.argv[1:])
