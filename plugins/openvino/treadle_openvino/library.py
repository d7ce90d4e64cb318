"""The only place that imports OpenVINO, so that it is never imported with its telemetry on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

__all__ = ["Node", "ops", "ov"]


@contextmanager
def _telemetry_off() -> Iterator[None]:
    switch = "OPENVINO_TELEMETRY_OPTOUT"
    before = os.environ.get(switch)
    os.environ[switch] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[switch]
        else:
            os.environ[switch] = before


# The import loads the model converter, which reports itself. The runtime reports nothing.
with _telemetry_off():
    import openvino
    import openvino.opset13

# OpenVINO's stubs leave out much of what its bindings accept.
ov: Any = openvino
ops: Any = openvino.opset13
Node: TypeAlias = Any
