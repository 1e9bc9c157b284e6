"""fmzoo's Transform and Trainer in a TFX pipeline of your own, behind a stock ExampleGen.

Usage: python examples/own_pipeline.py OUT
"""

import sys
from pathlib import Path

from tfx import v1 as tfx

import fmzoo
from fmzoo.demo import click_log
from fmzoo.pipeline import Config
from fmzoo.pipeline.components import Trainer, Transform

FEATURES = {"user": "categorical", "item": "categorical", "tags": "multi", "price": "numeric"}
CONFIG = Config.parse(
    {
        "data": {"label": "click", "task": "binary", "positive": "1", "negative": "0", "features": FEATURES},
        "model": {"name": "fm", "dim": 4},
        "training": {"epochs": 8, "l2": 0.001},
    }
)


def main(out: str) -> None:
    data, serving = Path(out, "data"), Path(out, "serving")
    data.mkdir(parents=True, exist_ok=True)
    click_log(8000).to_csv(data / "clicks.csv", index=False)

    config = CONFIG.model_dump_json()
    example_gen = tfx.components.CsvExampleGen(input_base=str(data))
    examples = example_gen.outputs["examples"]
    transform = Transform(examples=examples, config=config)
    trainer = Trainer(examples=examples, transform_graph=transform.outputs["transform_graph"], config=config)
    destination = tfx.proto.PushDestination(filesystem={"base_directory": str(serving)})
    pusher = tfx.components.Pusher(model=trainer.outputs["model"], push_destination=destination)
    pipeline = tfx.dsl.Pipeline(
        pipeline_name="own",
        pipeline_root=f"{out}/artifacts",
        components=[example_gen, transform, trainer, pusher],
        metadata_connection_config=tfx.orchestration.metadata.sqlite_metadata_connection_config(f"{out}/metadata.db"),
        beam_pipeline_args=["--runner=FnApiRunner", "--sdk_container_image=unused"],
    )
    tfx.orchestration.LocalDagRunner().run(pipeline)
    print(f"AUC {fmzoo.load(serving).evaluate(click_log(8000))['auc']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
