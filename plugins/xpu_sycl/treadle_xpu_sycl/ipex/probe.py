"""Lists torch's devices. The extension fails beside another torch, so versions come first."""

from collections.abc import Iterator
from importlib import metadata

import torch

from treadle.backend import Device, Unavailable
from treadle_xpu_sycl.devices import Tier

_PACKAGE = "intel-extension-for-pytorch"
_RELEASE = "2.8"  # its last
_REMEDY = "Install Treadle's ipex extra in an environment of its own, as docs/xpu.md shows."
_FORMATS = ("sym_int4", "sym_int8", "fp16", "bf16", "fp32")
# Queries take the cache's type, and the GPU's attention has no float32.
_ON_CPU = Tier("ipex", _FORMATS, ("float32",))
_ON_GPU = Tier("ipex", _FORMATS, ("float16",))


def probe() -> Iterator[Device | Unavailable]:
    versions = {name: _version(name) for name in (_PACKAGE, "torch")}
    for name, version in versions.items():
        if not version.startswith(f"{_RELEASE}."):
            found = f"{version} is installed" if version else "it is not installed"
            reason = f"kernels=ipex needs {name} {_RELEASE}, and {found}"
            yield Unavailable(reason=reason, remedy=_REMEDY)
            return

    # Each build of the extension has the kernels of one kind of device.
    if not versions[_PACKAGE].endswith("+xpu"):
        remedy = "Install its XPU build and torch's, or use --backend xpu --device cpu."
        yield Unavailable(reason=f"{_PACKAGE} is the build for CPUs", remedy=remedy, tier="gpu")
        yield _ON_CPU.on_cpu()
    elif not torch.xpu.is_available():
        remedy = "Install torch's XPU build and Intel's GPU driver, and join the render group."
        yield Unavailable(reason="torch finds no Intel GPU", remedy=remedy)
    else:
        yield from map(_gpu, range(torch.xpu.device_count()))


def _gpu(number: int) -> Device:
    try:
        return _ON_GPU.on_gpu(number, torch.xpu.mem_get_info(number)[0], is_integrated=False)
    except RuntimeError:
        # torch does not say which GPUs are integrated, but those cannot tell their free memory.
        total = torch.xpu.get_device_properties(number).total_memory
        return _ON_GPU.on_gpu(number, total, is_integrated=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""
