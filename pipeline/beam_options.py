"""Checks and completes Beam's command-line options. Imports no framework."""

import argparse
import re
from collections.abc import Iterable, Sequence

from fmzoo.core.errors import InputError, format_option
from fmzoo.core.object_stores import get_scheme

LOCAL_RUNNER_ARG = "--runner=FnApiRunner"  # The default runner downloads a program.
LOCAL_RUNNERS = {"", "fnapi", "direct", "bundlebaseddirect", "switchingdirect"}
# Without one of these, TFX builds a package of itself for the workers, which lacks fmzoo.
DEPENDENCY_OPTIONS = (
    "extra_package",
    "extra_packages",
    "requirements_file",
    "sdk_container_image",
    "setup_file",
    "worker_harness_container_image",
)
# An option, or a variable or JSON key inside one, that is named like a credential; or a URL with a password.
CREDENTIAL_NAME = r"\w*(?:secret|password|access_key|session_token|connection_string)\w*"
CREDENTIAL_PATTERN = re.compile(rf"""(?i)^--{CREDENTIAL_NAME}|{CREDENTIAL_NAME}(?=["']?\s*[=:])|://[^/@]*:[^/@]*@""")


def has_remote_workers(beam_args: Sequence[str]) -> bool:
    """Returns whether the runner's workers may be on other machines. Arguments that are not Beam's are ignored."""
    return _get_runner_name(beam_args) not in LOCAL_RUNNERS and _get_environment_type(beam_args) != "LOOPBACK"


def resolve_beam_args(beam_args: Sequence[str]) -> list[str]:
    """Returns `beam_args` with the defaults for what they omit.

    Raises:
        InputError: If they hold a credential, or do not tell Dataflow's workers where to find fmzoo.
    """
    option = format_option("beam_args")
    if any(map(CREDENTIAL_PATTERN.search, beam_args)):
        raise InputError(
            f"{option} has a credential, which logs and compiled files would show; set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, or GOOGLE_APPLICATION_CREDENTIALS, in the environment of the driver and the workers"
        )
    runner = _get_runner_name(beam_args)
    defaults = [] if runner else [LOCAL_RUNNER_ARG]
    if not any(_get_option(beam_args, name) for name in DEPENDENCY_OPTIONS):
        if runner == "dataflow":
            raise InputError(f"Dataflow's workers need fmzoo; add --sdk_container_image=IMAGE to {option}")
        defaults.append("--sdk_container_image=unused")  # Other runners take their image from --environment_config.
    return [*defaults, *beam_args]


def validate_worker_access(beam_args: Sequence[str], pipeline_root: str | None, input_files: Iterable[object]) -> None:
    """Raises an `InputError` if the workers are known to have none of this machine's files, and would need one."""
    has_containers = _get_runner_name(beam_args) == "dataflow" or _get_environment_type(beam_args) == "DOCKER"
    if not (has_containers and has_remote_workers(beam_args)):
        return
    cause = f"the workers that {format_option('beam_args')} asks for cannot open this machine's files"
    if get_scheme(pipeline_root) in ("", "file"):
        raise InputError(f"{cause}; give a gs:// or s3:// URI in {format_option('pipeline_root')}")
    if any(get_scheme(file) in ("", "file") for file in input_files):
        raise InputError(f"{cause}; give gs:// or s3:// URIs for the data and the side tables")


def _get_runner_name(beam_args: Sequence[str]) -> str:
    """Normalizes the name as Beam does, which ignores its case and any suffix "Runner"."""
    return _get_option(beam_args, "runner").rpartition(".")[2].lower().removesuffix("runner")


def _get_environment_type(beam_args: Sequence[str]) -> str:
    return _get_option(beam_args, "environment_type").upper()


def _get_option(beam_args: Sequence[str], name: str) -> str:
    """Returns the last value of the option `name`, or ""."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(f"--{name}", dest="value", nargs="?")
    return parser.parse_known_args(beam_args)[0].value or ""
