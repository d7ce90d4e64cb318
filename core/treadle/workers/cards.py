"""Finds the GPUs that engines would use. Probes load drivers, so they run in a process apart."""

import json
import subprocess
import sys
from contextlib import suppress

import msgspec

from treadle.config import EngineConfig
from treadle.errors import TreadleError


def find_cards(config: EngineConfig) -> list[str]:
    """Those as good as the best, or none if the model is to run on the CPU."""
    if config.device == "cpu" or config.backend == "cpu_native":
        return []
    command = [sys.executable, "-P", "-m", __name__]
    result = subprocess.run(command, input=msgspec.json.encode(config), capture_output=True)
    if result.returncode:
        raise TreadleError("Looking for GPUs failed. Run `treadle doctor`, or give --device cpu.")
    return list(json.loads(result.stdout.splitlines()[-1]))


def best_cards(config: EngineConfig) -> list[str]:
    from treadle.runtime.selection import load_plugins, rank_backends

    # An engine reports settings that cannot be met, when it starts.
    with suppress(TreadleError):
        choices = rank_backends(config, load_plugins(config.backend, config.backend_options))
        best = choices[0]
        peers = (choice.device for choice in choices if choice.plugin is best.plugin)
        # By kind and not by score, which may tell two like cards apart.
        names = {device.name: None for device in peers if device.tier == best.device.tier}
        return [] if best.device.name == "cpu" else [name for name in names if name != "cpu"]
    return []


if __name__ == "__main__":
    cards = best_cards(msgspec.json.decode(sys.stdin.buffer.read(), type=EngineConfig))
    print(f"\n{json.dumps(cards)}")  # on a line of its own, whatever a driver has printed
