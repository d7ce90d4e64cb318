"""Loads the library, which lies beside the runtime's wheels in the environment's lib folder."""

import ctypes
import hashlib
import os
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.backend import TreadleError
from treadle_xpu_sycl.sycl import abi

FILE_NAME = "libtreadle_xpu.so"
CPU_DRIVER = "libintelocl.so"
REBUILD = "Run `make xpu` in Treadle's folder."
_DRIVER_LIST = "OCL_ICD_FILENAMES"
_MOST_GPUS = 64


def library_folder() -> Path:
    return Path(sysconfig.get_path("data"), "lib")


def source_stamp() -> str:
    """As the build computes it, from the Python files that the library must agree with."""
    sources = (Path(__file__).with_name(name) for name in ("abi.py", "packing.py"))
    return "".join(hashlib.sha256(path.read_bytes()).hexdigest()[:8] for path in sources)


class Library:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._native = ctypes.CDLL(str(folder / FILE_NAME))
        except OSError as error:
            raise TreadleError(f"its library cannot be loaded ({error}). {REBUILD}") from None
        self._check_versions()
        self.functions = {name: self._declare(name) for name in abi.SIGNATURES}

    def gpus(self) -> list[abi.GpuInfo]:
        gpus, count = (abi.GpuInfo * _MOST_GPUS)(), ctypes.c_int32()
        with self._cpu_driver_listed():
            self.functions["list_gpus"](gpus, _MOST_GPUS, count)
        return list(gpus[: count.value])

    def open(self, device: int, half_gemm: bool) -> ctypes.c_void_p:
        queue = ctypes.c_void_p()
        with self._cpu_driver_listed():
            self.functions["open"](device, half_gemm, queue)
        return queue

    def _check_versions(self) -> None:
        if (found := self._native.treadle_contract_version()) != abi.CONTRACT_VERSION:
            raise TreadleError(
                f"its library was built for contract version {found}, and its Python code is for "
                f"version {abi.CONTRACT_VERSION}. {REBUILD}"
            )
        self._native.treadle_stamp.restype = ctypes.c_char_p
        if self._native.treadle_stamp().decode() != source_stamp():
            raise TreadleError(f"its library was built for another version of Treadle. {REBUILD}")

    def _declare(self, name: str) -> Callable[..., None]:
        def check(error: bytes | None, *_: object) -> None:
            if error is not None:
                reason = " ".join(error.decode(errors="replace").split())
                raise RuntimeError(f"SYCL failed in {name}: {reason}")

        function = getattr(self._native, f"treadle_{name}")
        function.argtypes, function.restype = abi.SIGNATURES[name], ctypes.c_char_p
        function.errcheck = check
        return function  # type: ignore[no-any-return]

    @contextmanager
    def _cpu_driver_listed(self) -> Iterator[None]:
        """A wheel cannot register its driver. OpenCL reads this once, and adds the system's."""
        before = os.environ.get(_DRIVER_LIST)
        drivers = filter(None, (str(self._folder / CPU_DRIVER), before))
        os.environ[_DRIVER_LIST] = os.pathsep.join(drivers)
        try:
            yield
        finally:
            del os.environ[_DRIVER_LIST]
            if before is not None:
                os.environ[_DRIVER_LIST] = before
