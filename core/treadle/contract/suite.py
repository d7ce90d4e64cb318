"""Lists the checks for everything that a backend declares."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from treadle.backend import (
    ALL_FORMATS,
    AdaptedLinear,
    BidirectionalAttention,
    Device,
    Experts,
    GroupAttention,
    LookAheadAttention,
    Setup,
)
from treadle.config import EngineConfig
from treadle.contract import attention, later_ops, matmul, ops, sampler, step
from treadle.contract.assertions import ROUNDING, ContractError, explain, one_torch_thread
from treadle.contract.op_model import Trial
from treadle.contract.small_model import FAMILIES, usual_model
from treadle.errors import TreadleError
from treadle.runtime.kernels import Kernels, open_kernels
from treadle.runtime.plugins import Plugin
from treadle.runtime.selection import device_names, load_plugins, usable_plugins

# More threads than the work divides among, and than most test machines have cores.
_CROWD = 9
_THREADS = 3


@dataclass(frozen=True)
class Check:
    """`name` starts with the op, and `target` is "backend/device/tier"."""

    target: str
    name: str
    _body: Callable[[], None] = field(repr=False)

    def __str__(self) -> str:
        return f"{self.target} {self.name}"

    def run(self) -> None:
        """Raises ContractError if the backend fails."""
        try:
            with one_torch_thread():
                self._body()
        except Exception as error:
            raise ContractError(f"{self}: {explain(error)}") from error


def checks(
    backend: str, *, device: str = "auto", options: Mapping[str, str] | None = None
) -> list[Check]:
    """For each device, tier and format of an installed backend. TreadleError if it has none."""
    config = EngineConfig(model="", backend=backend, backend_options=dict(options or {}))
    plugins = usable_plugins(config, load_plugins(backend, options))
    offers = [(plugin, offered) for plugin in plugins for offered in plugin.probe.devices]
    chosen = [offer for offer in offers if device in ("auto", *device_names(offer[1]))]
    if not chosen:
        names = ", ".join(dict.fromkeys(offered.name for _, offered in offers))
        raise TreadleError(f"--device {device} is not available here. Use one of: {names}.")
    return [c for offer in chosen for c in _Target(*offer, config.backend_options).checks()]


class _Target:
    def __init__(self, plugin: Plugin, device: Device, options: Mapping[str, str]) -> None:
        self._plugin, self._device = plugin, device
        self._compiles = "treadle_compile" in plugin.supplied
        self._name = f"{plugin.name}/{device.name}/{device.tier}"

        @cache  # opened by the first check that runs, so that listing them costs nothing
        def opened(dtype: str, threads: int) -> Kernels:
            setup = Setup(device=device, threads=threads, dtype=dtype, options=options)
            return open_kernels(plugin, setup)

        self._opened = opened

    def checks(self) -> Iterator[Check]:
        if not self._device.formats or not self._device.cache_dtypes:
            raise TreadleError(f"{self._name} declares no format or no cache dtype. Add one.")
        for format in self._device.formats:
            if format not in ALL_FORMATS:
                known = ", ".join(ALL_FORMATS)
                raise TreadleError(f"{self._name} declares {format!r}. Declare only: {known}.")
            yield from self._matmul_checks(format)
        for cache_dtype in self._device.cache_dtypes:
            yield from self._attention_checks(cache_dtype)
        yield from self._sampler_checks()
        yield from self._op_checks()
        yield from self._later_op_checks()
        yield from self._step_checks()

    def _matmul_checks(self, format: str) -> Iterator[Check]:
        exact = partial(self._exact, format=format)
        yield exact("weights.rows", matmul.embedding_rows)
        for body in (matmul.odd_shapes, matmul.tiny_scales, matmul.non_finite_rows):
            yield exact("matmul", body)
        yield exact("matmul", matmul.extreme_codes)
        for dtype in ROUNDING:
            thorough = self._is_thorough(format) or dtype == "auto"
            sizes: Callable[..., None] = (
                matmul.batch_sizes if thorough else matmul.one_token_and_many
            )
            yield self._check("matmul", sizes, dtype, format=format, dtype=dtype)
        yield from self._in_each_dtype("matmul", matmul.ordinary_activations, format=format)
        yield from self._invariant("matmul", matmul.invariance, format=format)

    def _attention_checks(self, cache_dtype: str) -> Iterator[Check]:
        exact = partial(self._exact, cache_dtype=cache_dtype)
        in_each_dtype = partial(self._in_each_dtype, cache_dtype=cache_dtype)
        yield exact("cache.block_bytes", attention.block_bytes)
        yield from in_each_dtype("cache.write", attention.written_slots)
        yield exact("cache.write", attention.reused_blocks)
        yield exact("cache.copy_block", attention.copied_block)
        if "treadle_block_transfer" in self._plugin.supplied:
            yield exact("transfer", attention.moved_blocks)
        yield from in_each_dtype("attention", attention.decode_and_prefill)
        for heads, window in attention.HEADS_AND_WINDOWS:
            yield exact("attention", attention.mixed_batch, heads=heads, window=window)
        for body in (attention.block_boundaries, attention.shared_blocks, attention.extreme_scores):
            yield exact("attention", body)
        yield from in_each_dtype("attention", attention.soft_cap)
        yield from self._invariant("attention", attention.invariance, cache_dtype=cache_dtype)

    def _sampler_checks(self) -> Iterator[Check]:
        if "treadle_sampler" in self._plugin.supplied:
            for vocabulary in (3, 1001):
                yield self._exact("sampler", sampler.every_setting, vocabulary=vocabulary)
        yield self._exact("sampler", sampler.ends_of_the_range)
        yield self._exact("sampler", sampler.unusable_logits)

    def _op_checks(self) -> Iterator[Check]:
        format = _finest(self._device.formats, "fp32")
        cache_dtype = _finest(self._device.cache_dtypes, "float32")

        def run(name: str) -> None:
            kernels = self._opened("float32", _THREADS)
            ops.against_the_formula(kernels, format, cache_dtype, "float32", [name])

        for name in ops.CASES:
            yield Check(self._name, f"step: op {name}", partial(run, name))
        if self._compiles:
            yield self._exact("step", step.unknown_op, cache_dtype=cache_dtype)

    def _later_op_checks(self) -> Iterator[Check]:
        """Those that the device does not declare are interpreted, with its kernels."""
        formats, cache_dtypes = self._device.formats, self._device.cache_dtypes
        finest = _finest(formats, "fp32"), _finest(cache_dtypes, "float32")

        def run(case: later_ops.Case, format: str, cache_dtype: str, is_invariant: bool) -> None:
            kernels = self._opened("float32", _THREADS)
            crowd = self._opened("float32", _CROWD) if is_invariant else None
            case.body(Trial(kernels, format, cache_dtype, "float32", crowd))

        for case in later_ops.CASES:
            is_declared, settings = case.op in (self._device.ops or ()), [finest]
            if case.op is Experts and is_declared:
                settings += [(format, finest[1]) for format in formats]
            if case.op is BidirectionalAttention and is_declared and "sym_int8" in formats:
                settings.append(("sym_int8", finest[1]))
            if case.op is AdaptedLinear and is_declared:
                settings.append((formats[0], finest[1]))
            if case.op in (GroupAttention, LookAheadAttention) and is_declared:
                settings += [(finest[0], cache_dtype) for cache_dtype in cache_dtypes]
            for format, cache_dtype in dict.fromkeys(settings):
                name = f"step: op {case.name} (format={format}, cache_dtype={cache_dtype})"
                is_invariant = is_declared and self._device.batch_invariant
                yield Check(self._name, name, partial(run, case, format, cache_dtype, is_invariant))

    def _step_checks(self) -> Iterator[Check]:
        formats, cache_dtypes = self._device.formats, self._device.cache_dtypes
        finest = _finest(cache_dtypes, "float32")
        whole = partial(self._check, "step", step.against_the_reference)
        for format in formats:
            thorough = self._is_thorough(format)
            usual, *others = _models_for(format, thorough)
            for model in (usual, *others) if thorough else others:
                case = {"model": model, "format": format, "cache_dtype": finest}
                yield whole("float32", **case, dtype="float32")
                if self._compiles and thorough and model in (usual, "uneven"):
                    yield self._exact("step", step.against_the_interpreter, **case)
            case = {"format": format, "cache_dtype": cache_dtypes[0]}
            yield whole("auto", model=usual, **case, dtype="auto")
            for model in (usual, *others) if format == formats[0] else (usual,):
                yield from self._invariant("step", step.invariance, model=model, **case)
        for cache_dtype in cache_dtypes[1:]:
            # As on the command line, where --dtype sets the cache's too.
            dtype = cache_dtype if cache_dtype in ROUNDING else "auto"
            if dtype != "float32":
                case = {"model": usual_model(formats[0]), "format": formats[0]}
                yield whole(dtype, **case, cache_dtype=cache_dtype, dtype=dtype)

    def _is_thorough(self, format: str) -> bool:
        """Only two formats meet every dtype at every batch size, and every model: it takes long."""
        return format in (self._device.formats[0], "fp32")

    def _exact(self, op: str, body: Callable[..., None], **case: object) -> Check:
        return self._check(op, body, "float32", **case)

    def _in_each_dtype(self, op: str, body: Callable[..., None], **case: object) -> list[Check]:
        return [self._check(op, body, dtype, **case, dtype=dtype) for dtype in ROUNDING]

    def _invariant(self, op: str, body: Callable[..., None], **case: object) -> Iterator[Check]:
        def run() -> None:
            body(self._opened("auto", 1), self._opened("auto", _CROWD), **case)

        if self._device.batch_invariant:
            yield Check(self._name, _name(op, body, case), run)

    def _check(self, op: str, body: Callable[..., None], dtype: str, /, **case: object) -> Check:
        def run() -> None:
            body(self._opened(dtype, _THREADS), **case)

        return Check(self._name, _name(op, body, case), run)


def _models_for(format: str, thorough: bool) -> list[str]:
    if usual_model(format) == "wide":
        return ["wide"]
    return ["even", "uneven", *(FAMILIES if thorough else ())]


def _finest(declared: Sequence[str], best: str) -> str:
    return best if best in declared else declared[0]


def _name(op: str, body: Callable[..., None], case: Mapping[str, object]) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in case.items())
    return f"{op}: {body.__name__.replace('_', ' ')}" + (f" ({settings})" if settings else "")
