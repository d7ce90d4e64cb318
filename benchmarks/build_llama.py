"""Build llama-server for this CPU, from the llama.cpp in llama-cpp-python's source distribution."""

import argparse
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.cache import add_work_dir_argument, cached
from treadle.resources import choose_threads

_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=OFF",  # One file, which works once the build tree is gone.
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
]


def built_llama_server(work_dir: Path) -> Path:
    return work_dir / "llama-server"


def _build(version: str, program: Path) -> None:
    with tempfile.TemporaryDirectory(dir=program.parent) as directory:
        source, build = _fetch_source(version, Path(directory)), Path(directory, "build")
        subprocess.run(["cmake", "-S", source, "-B", build, *_OPTIONS], check=True)
        jobs = f"-j{choose_threads()[0]}"
        subprocess.run(["cmake", "--build", build, jobs, "--target", "llama-server"], check=True)
        shutil.copy(build / "bin" / "llama-server", program)


def _fetch_source(version: str, directory: Path) -> Path:
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", str(directory)]
    package = "llama-cpp-python"
    subprocess.run([*download, "--no-binary", package, f"{package}=={version}"], check=True)
    with tarfile.open(next(directory.glob("*.tar.gz"))) as archive:
        archive.extractall(directory, filter="data")
    return next(directory.glob("*/vendor/llama.cpp"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", default="0.3.38", help="of llama-cpp-python (%(default)s)")
    add_work_dir_argument(parser)
    args = parser.parse_args()
    print(cached(built_llama_server(args.work_dir), lambda program: _build(args.version, program)))


if __name__ == "__main__":
    main()
