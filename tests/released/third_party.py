"""Makes the frozen plugin discoverable as `version_one`, without installing it.

Use the `version_one` fixture in a test's own process, or `environment(folder)` for a server.
"""

import os
import tomllib
from pathlib import Path

NAME = "version_one"
SOURCE = Path(__file__).with_name("plugin")


def search_path(folder):
    """Writes into `folder` the metadata that pip would, and returns what to put on sys.path."""
    project = tomllib.loads((SOURCE / "pyproject.toml").read_text())["project"]
    name, version = project["name"], project["version"]
    metadata = Path(folder) / f"{name.replace('-', '_')}-{version}.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    module = project["entry-points"]["treadle.backends"][NAME]
    (metadata / "entry_points.txt").write_text(f"[treadle.backends]\n{NAME} = {module}\n")
    return [str(folder), str(SOURCE)]


def environment(folder):
    paths = [*search_path(folder), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
