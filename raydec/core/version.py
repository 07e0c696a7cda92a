"""raydec's own version."""

from functools import cache
from importlib import metadata


@cache
def installed_version() -> str | None:
    """Returns None for a checkout that is not installed."""
    try:
        return metadata.version("raydec")
    except metadata.PackageNotFoundError:
        return None
