"""Finds backends by entry point. Listing them imports none."""

from importlib.metadata import entry_points

_GROUP = "treadle.backends"


def installed_backends() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def import_backend(name: str) -> object:
    return entry_points(group=_GROUP)[name].load()


def distribution_of(name: str) -> str:
    """The name and version of the package that installed this backend."""
    distribution = entry_points(group=_GROUP)[name].dist
    return f"{distribution.name} {distribution.version}" if distribution else "unknown"
