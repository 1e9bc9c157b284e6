"""Reporter: renders the other components' results as one HTML report."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from tensorflow_metadata.proto.v0.anomalies_pb2 import Anomalies, AnomalyInfo
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import ExampleAnomalies, ModelBlessing, ModelEvaluation, ModelRun, PushedModel

from fmzoo.core import filesystem
from fmzoo.core.errors import quote_value
from fmzoo.core.fit_report import FitReport
from fmzoo.pipeline.components.evaluator import FINDINGS_FILE
from fmzoo.pipeline.components.trainer import FIT_FILE
from fmzoo.pipeline.config import Config
from fmzoo.pipeline.examples import EVAL, get_split_uri
from fmzoo.pipeline.run import REPORT_FILE
from fmzoo.serving.metadata import VALIDATION_RESULT_FILE, deserialize_validation_result
from fmzoo.serving.validation_result import ValidationResult

MISSING_VALUE_TYPES = {AnomalyInfo.FEATURE_TYPE_LOW_FRACTION_PRESENT, AnomalyInfo.FEATURE_TYPE_LOW_NUMBER_PRESENT}
OOV_VALUE_TYPE = AnomalyInfo.ENUM_TYPE_UNEXPECTED_STRING_VALUES


class RunResults(NamedTuple):
    """The results of the Pusher, the Evaluator and the Trainer.

    Attributes:
        version: The number of the pushed version, or None.
        validation_result: The gate's checks.
        fit_report: The learning curves and the chosen hyperparameters.
        findings: The content of the Evaluator's `FINDINGS_FILE`.
    """

    version: int | None
    validation_result: ValidationResult
    fit_report: FitReport
    findings: dict[str, Any]


@component
def Reporter(
    model_run: InputArtifact[ModelRun],
    evaluation: InputArtifact[ModelEvaluation],
    blessing: InputArtifact[ModelBlessing],
    pushed_model: InputArtifact[PushedModel],
    anomalies: InputArtifact[ExampleAnomalies],
    report: OutputArtifact[ModelEvaluation],
    config: Parameter[str],
    seconds: Parameter[str] = "{}",
) -> None:
    """Writes `report.html` to the artifact `report`.

    Args:
        model_run: The Trainer's output.
        evaluation: The Evaluator's output.
        blessing: The Evaluator's output.
        pushed_model: The Pusher's output.
        anomalies: The ExampleValidator's output.
        report: The output artifact.
        config: A `Config` as JSON, with the sections `data` and `model`.
        seconds: Each component's duration as JSON. The local runner sets it; Kubeflow displays durations itself.
    """
    from fmzoo.analysis.reports import training_report  # No other component needs matplotlib.

    parsed_config = Config.model_validate_json(config)
    schema_diff = Anomalies.FromString(filesystem.read_bytes(get_split_uri(anomalies, EVAL), "SchemaDiff.pb") or b"")
    results = read_results(model_run, evaluation, blessing, pushed_model)
    html = training_report.render_training_report(
        parsed_config.data,
        parsed_config.model.name,
        version=results.version,
        validation_result=results.validation_result,
        fit_report=results.fit_report,
        findings=results.findings,
        anomalies=list(_describe_anomalies(schema_diff.anomaly_info, results.findings["anomalies"])),
        durations=json.loads(seconds),
    )
    filesystem.write_file(html, report.uri, REPORT_FILE)


def _describe_anomalies(anomalies: Mapping[str, AnomalyInfo], counts: Mapping[str, Any]) -> Iterator[str]:
    """Rewords the anomalies with the Evaluator's `counts`, because TFDV calls one missing value "Column dropped"."""
    for name in sorted(anomalies):
        types = {reason.type for reason in anomalies[name].reason}
        if types & MISSING_VALUE_TYPES and (count := counts["missing_counts"].get(name)):
            yield f"{quote_value(name)} is missing in {count:,} of {counts['missing_row_count']:,} validation rows"
        if OOV_VALUE_TYPE in types and (count := counts["oov_counts"].get(name)):
            values = ", ".join(
                f"{quote_value(value)} ({frequency:,})" for value, frequency in counts["oov_values"][name]
            )
            row_count = counts["oov_row_count"]
            yield f"{quote_value(name)} is out of vocabulary in {count:,} of {row_count:,} validation rows: {values}"
        for reason in anomalies[name].reason:
            if reason.type not in {*MISSING_VALUE_TYPES, OOV_VALUE_TYPE}:
                yield f"{quote_value(name)}, in validation against training: {reason.description}"


def read_results(
    model_run: ModelRun, evaluation: ModelEvaluation, blessing: ModelBlessing, pushed_model: PushedModel
) -> RunResults:
    """Reads a run's results from those four artifacts."""

    def read_json(artifact: Any, name: str) -> Any:
        return json.loads(filesystem.read_bytes(artifact.uri, name) or b"")

    return RunResults(
        version=int(pushed_model.get_string_custom_property("pushed_version") or 0) or None,
        validation_result=deserialize_validation_result(read_json(blessing, VALIDATION_RESULT_FILE)),
        fit_report=FitReport(**read_json(model_run, FIT_FILE)),
        findings=read_json(evaluation, FINDINGS_FILE),
    )
