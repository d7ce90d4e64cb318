"""How this backend names and ranks its devices, whichever kernels it uses."""

from dataclasses import dataclass

from treadle.backend import Device, available_memory

# On either side of cpu_native: an integrated GPU reads weights no faster than the CPU beside it.
_DISCRETE_SCORE, _INTEGRATED_SCORE = 100, 40


@dataclass(frozen=True)
class Tier:
    name: str
    formats: tuple[str, ...]
    cache_dtypes: tuple[str, ...]

    def on_cpu(self) -> Device:
        return self._device("cpu", 0, available_memory())  # used only when it is named

    def on_gpu(self, number: int, free_memory: int, is_integrated: bool) -> Device:
        if is_integrated:
            free_memory = min(free_memory, available_memory())
        score = _INTEGRATED_SCORE if is_integrated else _DISCRETE_SCORE
        return self._device(f"xpu:{number}", score, free_memory)

    def _device(self, name: str, score: int, memory: int) -> Device:
        return Device(
            name=name,
            tier=self.name,
            score=score,
            memory=memory,
            formats=self.formats,
            cache_dtypes=self.cache_dtypes,
        )
