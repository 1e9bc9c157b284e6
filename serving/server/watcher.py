"""Polls the configuration and the serving directories, and keeps the versions that they select loaded."""

import logging
import posixpath
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fmzoo.core.errors import InputError, quote_value
from fmzoo.serving.server.model_config import ModelConfig
from fmzoo.serving.server.served_model import ServedModel
from fmzoo.serving.server.version_cache import VersionCache

POLL_INTERVAL_SECONDS = 1.0

logger = logging.getLogger(__name__)


class ModelVersions(NamedTuple):
    """The served versions of one model.

    Attributes:
        config: The configuration that selected them.
        loaded: The versions by number. There is at least one, and one for each label of `config`.
        failures: The error message of each version that the policy selects but that did not load, by number.
    """

    config: ModelConfig
    loaded: Mapping[int, ServedModel]
    failures: Mapping[int, str]


class ModelWatcher:
    """Holds the models to serve.

    Args:
        read_configs: Returns the current configuration. It is called for each update.

    Attributes:
        models: The models by name. The mapping is replaced and never changed, so a request that has read it sees
            the same versions and labels throughout.
        warnings: The message of each problem that the last update found, by a key that identifies the problem.

    Raises:
        InputError: If the configuration is invalid, or a model has no version that loads, or a label's does not.
    """

    def __init__(self, read_configs: Callable[[], list[ModelConfig]]) -> None:
        self._read_configs, self._cache = read_configs, VersionCache()
        self.warnings: dict[str, str] = {}
        self.models: Mapping[str, ModelVersions] = self._load_models()

    def poll_models(self, stop_event: threading.Event) -> None:
        """Updates the models every `POLL_INTERVAL_SECONDS` until `stop_event` is set."""
        while not stop_event.wait(POLL_INTERVAL_SECONDS):
            self.update_models()

    def update_models(self) -> None:
        """Applies the current configuration, or else the last good one. A problem is logged only when it is new."""
        errors: list[Exception] = []
        try:
            self.models = self._load_models()
        except Exception as error:  # After any error, the loaded versions continue to be served.
            errors.append(error)
            self.models = {name: self._refresh_versions(model, errors) for name, model in self.models.items()}
        self._cache.evict_unused_entries(
            model.config.get_directory(version) for model in self.models.values() for version in model.loaded
        )
        self._log_new_warnings(errors)

    def _log_new_warnings(self, errors: list[Exception]) -> None:
        # An outage is one problem, although the message of each failed request may differ.
        warnings = {
            "storage" if isinstance(error, OSError) else str(error): f"Keeping the last good configuration: {error}"
            for error in errors
        }
        for name, model in self.models.items():
            for version, message in model.failures.items():
                warnings[message] = f"Not serving version {version} of {quote_value(name)}: {message}"
        for key, warning in warnings.items():
            if key not in self.warnings:
                logger.warning("%s", warning)
        self.warnings = warnings

    def _load_models(self) -> dict[str, ModelVersions]:
        return {config.name: self._load_versions(config) for config in self._read_configs()}

    def _refresh_versions(self, model: ModelVersions, errors: list[Exception]) -> ModelVersions:
        """Returns the versions that `model.config` selects now. On an error, appends it and returns `model`."""
        try:
            return self._load_versions(model.config)
        except Exception as error:
            errors.append(error)
            return model

    def _load_versions(self, config: ModelConfig) -> ModelVersions:
        """Loads the latest versions that the policy allows and that load, and those that have a label."""
        loaded, failures = dict[int, ServedModel](), dict[str, str]()
        for directory in config.list_candidate_directories():
            entry = self._cache.load_version(directory)
            if entry.model:
                loaded[entry.model.version] = entry.model
            else:
                failures[posixpath.basename(directory)] = entry.error_message
            if len(loaded) == config.max_versions:
                break
        if not loaded:
            raise InputError(next(iter(failures.values()), f"{config.base_path} holds no version"))
        for label, version in sorted(config.labels.items()):
            entry = self._cache.load_version(config.get_directory(version))
            if not entry.model:
                raise InputError(f"the label {quote_value(label)} needs version {version}, but {entry.error_message}")
            loaded[version] = entry.model
        return ModelVersions(config, loaded, {int(version): message for version, message in failures.items()})
