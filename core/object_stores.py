"""Opens fsspec's file system for a URI, and translates its errors. Credentials come from the environment alone."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fmzoo.core.errors import InputError, StorageError

# By scheme. `minio://` is Kubeflow's name for an S3 endpoint.
PROTOCOLS = {"s3": "s3", "minio": "s3", "gs": "gs", "file": "file"}
MINIO_ENDPOINT_VARIABLE = "MINIO_ENDPOINT_URL"
ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "minio": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", MINIO_ENDPOINT_VARIABLE),
}
CREDENTIAL_HINTS = {
    "s3": "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "set GOOGLE_APPLICATION_CREDENTIALS, or run `gcloud auth application-default login`",
}
# By name, because importing botocore and Google's client takes a second.
MISSING_CREDENTIAL_ERRORS = {
    "DefaultCredentialsError",
    "NoCredentialsError",
    "PartialCredentialsError",
    "ProfileNotFound",
}


def is_remote(source: object) -> bool:
    """Returns whether `source` is a URI, such as `s3://bucket/file`."""
    return isinstance(source, str) and bool(re.match(r"[\w+.-]+://", source))


def join_location(directory: Path | str, *names: str) -> Path | str:
    """Returns a URI under a remote `directory`, and otherwise a `Path`."""
    return posixpath.join(directory, *names) if is_remote(directory) else Path(directory, *names)


def get_scheme(uri: object) -> str:
    """Returns the scheme of `uri`, or "" for a local path."""
    return str(uri).partition("://")[0] if is_remote(uri) else ""


def validate_uri(uri: object) -> None:
    """Raises an `InputError` if `uri` has an unsupported scheme, credentials or no bucket. A local path is valid."""
    if not (scheme := get_scheme(uri)):
        return
    # These messages omit the URI, which may have a password or a signature.
    if scheme not in PROTOCOLS:
        raise InputError(f"the scheme {scheme}:// is not supported; use s3://, minio://, gs:// or a local path")
    bucket = str(uri).partition("://")[2].partition("/")[0]
    if scheme != "file" and (
        not re.fullmatch(r"[\w.-]+", bucket) or re.search(r"(?i)[?&](x-amz-|x-goog-|signature=)", str(uri))
    ):
        raise InputError(
            f"expected {scheme}://BUCKET/PATH, without a host, a port or credentials; give those in the environment"
        )


@contextmanager
def open_filesystem(uri: str) -> Iterator[tuple[Any, str]]:
    """Yields the fsspec file system of a URI or a local path, and the path in it.

    Raises:
        InputError: If `uri` is invalid, or the credentials are missing or are refused.
        StorageError: If the store does not answer, or reports another failure than a `FileNotFoundError`.
    """
    import fsspec

    validate_uri(uri)
    scheme = get_scheme(uri)
    protocol, path = PROTOCOLS.get(scheme, "file"), uri.removeprefix(f"{scheme}://") if scheme else uri
    if protocol == "file":
        yield fsspec.filesystem(protocol, auto_mkdir=True), str(Path(path).absolute())
        return
    endpoint = next(filter(None, map(os.environ.get, ENDPOINT_VARIABLES.get(scheme, ()))), None)
    if scheme == "minio" and not endpoint:
        raise InputError(f"{uri} needs the server's address; set AWS_ENDPOINT_URL, as in http://localhost:9000")
    # Without a `token`, gcsfs falls back to anonymous access. Cached listings would hide another process's push.
    options = {"token": "google_default"} if protocol == "gs" else {"endpoint_url": endpoint} if endpoint else {}
    options |= fsspec.config.conf.get(protocol, {})
    try:
        yield fsspec.filesystem(protocol, use_listings_cache=False, **options), path.rstrip("/")
    except (FileNotFoundError, InputError, StorageError):
        raise
    except Exception as error:
        fsspec.get_filesystem_class(protocol).clear_instance_cache()  # An instance keeps its credentials.
        raise _translate_error(error, uri, protocol, endpoint) from None


def _translate_error(error: Exception, uri: str, protocol: str, endpoint: str | None) -> Exception:
    """Returns a one-line error without the URLs in `error`, which may hold a password."""
    if type(error).__name__ in MISSING_CREDENTIAL_ERRORS:
        return InputError(f"{uri}: no credentials were found; {CREDENTIAL_HINTS[protocol]}")
    if isinstance(error, PermissionError) or re.match("Forbidden|Invalid Credentials", str(error)):
        return InputError(f"{uri}: access is denied; check the bucket's permissions, or {CREDENTIAL_HINTS[protocol]}")
    store = f"the store at {urlsplit(endpoint).netloc.rpartition('@')[2]}" if endpoint else "the store"
    cause = re.sub(r'(: )?"?https?://\S+', "", " ".join(str(error).split())) or type(error).__name__
    return StorageError(f"{uri}: a request to {store} failed ({cause}); check that it is up, and try again")
