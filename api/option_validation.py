"""Validates the options that belong to one call, and so have no declaration with a range."""

from fmzoo.core.errors import InputError, format_option


def validate_minimum(name: str, value: float | None, minimum: float) -> None:
    """Raises an `InputError` that names the option `name`, unless `value` is None or at least `minimum`."""
    if value is not None and not value >= minimum:
        raise InputError(f"{format_option(name)} must be at least {minimum}, not {value}")
