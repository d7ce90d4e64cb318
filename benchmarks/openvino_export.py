"""OpenVINO GenAI's own environment, and a checkpoint exported for it the way Intel documents."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.cache import cached
from benchmarks.models import PEER_FORMATS

_INT4 = ["--weight-format", "int4", "--group-size", "32", "--ratio", "1.0"]
_COMPRESSION = {
    "sym_int4": [*_INT4, "--sym", "--backup-precision", "int8_sym"],
    "sym_int8": ["--weight-format", "int8", "--sym"],
}


def openvino_python(work_dir: Path) -> Path:
    """A separate environment, because the exporter needs an older transformers than Treadle."""

    def make(directory: Path) -> None:
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        pip = [str(directory / "bin" / "python"), "-m", "pip", "--quiet"]
        torch = f"torch=={version('torch').partition('+')[0]}"
        subprocess.run([*pip, "install", torch, "openvino-genai", "optimum-intel"], check=True)
        # Without its telemetry package OpenVINO sends nothing, whatever the user's settings say.
        # torchvision is not needed for text, and its import fails beside a CPU build of torch.
        subprocess.run([*pip, "uninstall", "-y", "openvino-telemetry", "torchvision"], check=True)

    return cached(work_dir / "openvino-venv", make) / "bin" / "python"


def openvino_model(checkpoint: Path, weight_format: str, python: Path) -> Path:
    weight_format = PEER_FORMATS.get(weight_format, weight_format)

    def make(directory: Path) -> None:
        export = [str(python), "-m", "optimum.commands.optimum_cli", "export", "openvino"]
        source = ["--model", str(checkpoint), "--task", "text-generation-with-past"]
        subprocess.run([*export, *source, *_COMPRESSION[weight_format], directory], check=True)

    return cached(checkpoint.with_name(f"{checkpoint.name}-openvino-{weight_format}"), make)
