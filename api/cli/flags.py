"""Builds the argument parser from the declared options. Imports no framework, so that `--help` is instant."""

import argparse
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any, Literal, NoReturn, get_args, get_origin

from fmzoo.analysis.search_space import DEFAULT_TRIAL_COUNT
from fmzoo.core.errors import InputError, quote_value, suggest_closest_name
from fmzoo.core.options import HELP_ORDER, NameTuple, Option, Scope, parse_names
from fmzoo.core.tasks import DEFAULT_TOP
from fmzoo.option_registry import OPTIONS, select_options

FILE_HELP = "CSV, TSV, Parquet, TFRecord or libFM text, plain or gzipped; or a directory of them"
NAME_RANGE_HELP = "In a list of column names, I1..I13 stands for I1,I2,...,I13."
NUMBER_METAVARS = {int: "N", float: "X"}


class Parser(argparse.ArgumentParser):
    """An argument parser that raises a one-line `InputError`, and suggests the closest command, choice or flag."""

    def error(self, message: str) -> NoReturn:
        """Raises `message` as an `InputError`, in place of printing the usage and exiting."""
        match = re.search(r"invalid choice: '(.*)' \(choose from (.*)\)", message)
        hint = suggest_closest_name(match[1], re.findall(r"[a-z]+", match[2])) if match else ""
        raise InputError(f"{message}; {hint}see `{self.prog} --help`")

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        """Rejects an unknown flag before parsing, or a misspelled `--out` would be reported as a missing one."""
        known_flags = self._option_string_actions
        for flag in (word.partition("=")[0] for word in args or () if re.fullmatch(r"--[\w-]+(=.*)?", word)):
            if flag not in known_flags and self._subparsers is None:
                hint = suggest_closest_name(flag, known_flags)
                raise InputError(f"there is no flag {quote_value(flag)}; {hint}see `{self.prog} --help`")
        return super().parse_known_args(args, namespace)


def parse_name_ranges(text: str) -> list[str]:
    """Like `parse_names`, but expands a range such as `I1..I3` to `I1,I2,I3`."""
    names = []
    for name in parse_names(text):
        if match := re.fullmatch(r"(\D*)(\d{1,4})\.\.\1(\d{1,4})", name):
            prefix, start, end = match.groups()
            names += [f"{prefix}{number}" for number in range(int(start), int(end) + 1)]
        else:
            names.append(name)
    return names


def parse_integers(text: str) -> list[int]:
    """Parses comma-separated integers."""
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected integers such as 400,400, not {quote_value(text)}") from None


def parse_port(text: str) -> int:
    """Parses a TCP port number."""
    try:
        if 0 <= (port := int(text)) < 2**16:
            return port
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"invalid port {quote_value(text)}, expected 0 to 65535")


def build_parser() -> Parser:
    """Returns the parser of all commands. It stores the command's name in `command`."""
    parser = Parser(prog="fmzoo", description="From a table of clicks, ratings or plays to a served recommender.")
    parser.add_argument("--version", action="version", version=f"fmzoo {version('fmzoo')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> Parser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    def add_training_command(name: str, summary: str, scope: Scope, out_help: str = "the run's directory") -> Parser:
        command = add_command(name, summary)
        command.add_argument("data", nargs="+", metavar="FILE", help=FILE_HELP)
        command.add_argument("--out", required=True, help=out_help)
        _add_flags(command, select_options(scope).values())
        return command

    def add_model_command(name: str, summary: str, scope: Scope | None = None, nargs: Any = None) -> Parser:
        command = add_command(name, summary)
        command.add_argument(
            "model", nargs=nargs, metavar="MODEL", help="a run's directory, its serving directory or a version"
        )
        _add_flags(command, [OPTIONS["verbose"], *(select_options(scope).values() if scope else ())])
        return command

    def add_scoring_command(name: str, summary: str) -> Parser:
        command = add_model_command(name, summary, Scope.READING)
        command.add_argument("files", nargs="+", metavar="FILE", help=FILE_HELP)
        return command

    def add_top_flag(command: Parser, summary: str = "the length of each list") -> None:
        command.add_argument(
            "--top", type=int, default=DEFAULT_TOP, metavar="N", help=f"{summary} (default %(default)s)"
        )

    def add_include_seen_flag(command: Parser) -> None:
        command.add_argument(
            "--include-seen", action=argparse.BooleanOptionalAction, help="keep each user's seen items in their list"
        )

    add_training_command("train", "train a model, and push it to OUT/serving if it passes the gate", Scope.TRAIN)
    add_scoring_command("predict", "write a prediction for each row, as CSV")

    evaluate = add_scoring_command("evaluate", "compute a model's metrics on labelled rows or positive events")
    add_top_flag(evaluate, "the cutoff of the ranking metrics")
    evaluate.add_argument("--group", metavar="COL", help=OPTIONS["group"].help)
    add_include_seen_flag(evaluate)
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="write the metrics as JSON")

    importance = add_scoring_command(
        "importance", "write each column's permutation importance on labelled rows, as CSV"
    )
    importance.add_argument(
        "--rows", type=int, metavar="N", help="the sample's size (default: by the number of columns)"
    )
    importance.add_argument("--repeats", type=int, metavar="N", help="permutations of each column (default: up to 5)")
    importance.add_argument("--label", metavar="COL", help="the one of several labels to measure (default: the first)")
    importance.add_argument("--seed", type=int, default=0, metavar="N", help=OPTIONS["seed"].help)

    serve = add_model_command("serve", "serve a model with TF Serving's gRPC and REST APIs", nargs="?")
    serve.add_argument(
        "--model-config-file",
        metavar="FILE",
        help="in place of MODEL: TF Serving's list of models, versions and labels",
    )
    serve.add_argument("--port", type=parse_port, default=8500, help="default %(default)s; 0 selects a free port")
    serve.add_argument("--rest-port", type=parse_port, default=8501, help="default %(default)s")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default %(default)s)")
    serve.add_argument("--name", default="fmzoo", help="the model's name in requests (default %(default)s)")

    recommend = add_model_command("recommend", "write the top items for each user, as CSV", Scope.READING)
    recommend.add_argument("--users", required=True, metavar="FILE", help="a row for each user")
    recommend.add_argument("--items", metavar="FILE", help="a row for each item (default: the model's catalog)")
    add_top_flag(recommend)
    add_include_seen_flag(recommend)
    recommend.add_argument("--label", metavar="COL", help="the one of several labels to rank by (default: the first)")
    recommend.add_argument("--exclude", metavar="FILE", help="further user-item pairs to leave out")
    recommend.add_argument("--keys", type=parse_names, default=[], metavar="USER,ITEM", help="the two id columns")

    similar = add_model_command(
        "similar", "write the nearest items to each item in a retrieval model, as CSV", Scope.READING
    )
    similar.add_argument("--items", required=True, metavar="FILE", help="a row for each item")
    add_top_flag(similar)

    add_scoring_command("explain", "write the terms that add up to each row's logit, as CSV")

    embeddings = add_model_command("embeddings", "write a column's embeddings, or both towers' vectors")
    embeddings_output = embeddings.add_mutually_exclusive_group(required=True)
    embeddings_output.add_argument("--field", metavar="COL", help="write each value of this column, as CSV")
    embeddings_output.add_argument("--towers", metavar="DIR", help="write users.parquet and items.parquet here")

    add_training_command(
        "interactions", "compare the important pairs of columns in an FM with those that GBFM selects", Scope.DATA
    )

    compare = add_training_command("compare", "train several models on one split, and print a table", Scope.DATA)
    compare.add_argument(
        "--models", type=parse_names, default=[], metavar="A,B", help="default: all that suit the columns"
    )

    search = add_training_command(
        "tune", "search for the best model and hyperparameters, and write their configuration", Scope.DATA
    ).add_argument_group("the search")
    search.add_argument(
        "--trials",
        type=int,
        default=DEFAULT_TRIAL_COUNT,
        metavar="N",
        help="including resumed ones (default %(default)s)",
    )
    search.add_argument("--timeout", type=float, metavar="SECONDS", help="start no further trial after this time")
    search.add_argument(
        "--models", type=parse_names, default=[], metavar="A,B", help="default: deepfm,fm,dcnv2,finalmlp, or twotower"
    )
    search.add_argument("--restart", action="store_true", help="discard the trials in OUT, in place of resuming them")

    cluster = add_training_command(
        "compile",
        "write the pipeline as a file for Kubeflow Pipelines or Vertex AI",
        Scope.TRAIN,
        out_help="a .yaml file, or a directory for pipeline.yaml",
    ).add_argument_group("the cluster")
    cluster.add_argument("--image", default="fmzoo", help="built from the Dockerfile (default %(default)s)")
    cluster.add_argument("--accelerator", metavar="TYPE[:COUNT]", help="the Trainer's, such as nvidia.com/gpu:2")
    cluster.add_argument("--s3-endpoint", metavar="URL", help="the S3 server, as the pods reach it")
    cluster.add_argument("--s3-secret", metavar="NAME", help="the Kubernetes secret with the steps' S3 credentials")

    versions = add_command("versions", "list each version's time, data, metrics and gate result")
    rollback = add_command("rollback", "push a copy of an earlier version, which servers and the gate then use")
    for command in (versions, rollback):
        command.add_argument("out", metavar="OUT", help="a run's directory, or a serving directory")
    versions.add_argument("--json", dest="as_json", action="store_true", help="write the list as JSON")
    rollback.add_argument("--to", type=int, metavar="N", help="the version to restore (default: the previous one)")

    demo = add_command("demo", "train on generated clicks and plays, serve both models and query them")
    _add_flags(demo, [OPTIONS["verbose"]])
    demo.add_argument("--out", help="keep the run in this directory")
    return parser


def _add_flags(command: Parser, options: Iterable[Option]) -> None:
    """Adds a flag for each option, under its group's heading."""
    headings: dict[str | None, Any] = {None: command}
    for option in sorted(options, key=lambda option: HELP_ORDER.index(option.group)):
        if (title := option.group.title) not in headings:
            headings[title] = command.add_argument_group(title)
        flag = "--" + option.name.replace("_", "-")
        headings[title].add_argument(flag, help=option.help.replace("%", "%%"), **_derive_flag_arguments(option))
        if option.value_type == NameTuple:
            command.epilog = NAME_RANGE_HELP


def _derive_flag_arguments(option: Option) -> dict[str, Any]:
    """Returns the keywords of `add_argument` that parse the option's value."""
    value_type, metavar = option.value_type, option.metavar
    if value_type is bool:
        return {"action": argparse.BooleanOptionalAction if option.is_stored else "store_true"}
    if option.is_repeated:
        return {"action": "append", "default": [], "metavar": metavar}
    if value_type == NameTuple:
        return {"action": "extend", "default": [], "type": parse_name_ranges, "metavar": metavar or "A,B"}
    if value_type == tuple[int, ...]:
        return {"type": parse_integers, "metavar": metavar}
    if value_type in NUMBER_METAVARS:
        return {"type": value_type, "metavar": metavar or NUMBER_METAVARS[value_type]}
    if get_origin(value_type) is Literal and not metavar:
        return {"choices": get_args(value_type)}
    return {"type": option.parse, "metavar": metavar}
