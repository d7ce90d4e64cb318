"""Finds backends by entry point. Listing them imports none."""

from importlib.metadata import entry_points

_GROUP = "treadle.backends"


def installed_backends() -> list[str]:
    return sorted(entry_points(group=_GROUP).names)


def import_backend(name: str) -> object:
    return entry_points(group=_GROUP)[name].load()
