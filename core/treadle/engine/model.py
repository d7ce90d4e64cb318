"""Puts a model on a backend, with its weights, cache and step, and tries it before any request."""

import logging
import math
import time
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

from torch import Tensor

from treadle.backend import AdaptedLinear, Caches, Device, Op, Step
from treadle.config import EngineConfig
from treadle.contract.self_test import start_backend
from treadle.engine.batching import make_batch
from treadle.engine.cache.disk.model_key import model_key
from treadle.engine.cache.manager import CacheManager, Copy
from treadle.engine.cache.size import (
    WARM_UP_TOKENS,
    CacheShape,
)
from treadle.engine.conversion import load_converted
from treadle.engine.fitting import (
    Aside,
    cache_costs,
    fit_cache,
    fit_weights,
    set_aside,
    step_shortfall,
)
from treadle.engine.images.model import ImageModel, find_tower
from treadle.engine.sampling import draw_tokens
from treadle.engine.scheduler import Scheduler
from treadle.engine.sequence import Sequence
from treadle.engine.splitting import Split, joined
from treadle.engine.wire import Share
from treadle.errors import TreadleError, describe
from treadle.messages import CardShare, Fallback, Job, Limits
from treadle.models.adapters import AdapterTargets, usual_adapter_bytes
from treadle.models.families import read_layout
from treadle.models.implementation import uses_fallback
from treadle.models.loading import Loader, open_checkpoint
from treadle.models.planning import bytes_by_format, separate_unlike_parts, warn_of_unused
from treadle.models.pooling import Pooling, require_generation
from treadle.models.pooling_formats import with_pooling_formats
from treadle.resources import choose_nodes, choose_threads
from treadle.runtime.executable import CachePart, Executable
from treadle.runtime.kernels import Kernels, loaded_format
from treadle.runtime.pipeline import Pipeline, SplitCaches
from treadle.runtime.selection import Choice, is_card, load_plugins

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Model:
    device: Device
    kernels: Kernels
    step: Step
    interpreted_because: str | None  # None if the step is compiled
    caches: Caches
    cache_shape: CacheShape
    limits: Limits
    backend: str
    weight_format: str
    cache_dtype: str
    folder: Path
    spare_memory: int  # what its weights and its cache leave
    prediction_step: Step | None = None  # its own head's guess at the token after next
    images: ImageModel | None = None
    adapter_targets: AdapterTargets | None = None
    disk_key: bytes = b""  # a digest of what its cache's contents depend on, if they go to disk
    fallback: Fallback | None = None  # if it is transformers' own module
    pooling: Pooling | None = None  # unless it generates
    step_for_short: Step | None = None  # an embedder's, with finer weights
    cards: tuple[CardShare, ...] = ()  # if it is split among several; `kernels` are the first's

    @property
    def blocks(self) -> int:
        """Of the first group, which is that of full attention where the model has any."""
        return self.cache_shape.blocks[0] if self.cache_shape.blocks else 0

    @property
    def cache_parts(self) -> tuple[CachePart, ...]:
        if isinstance(self.caches, SplitCaches):
            return self.caches.parts
        return (CachePart(self.kernels, self.caches, tuple(range(len(self.caches.groups)))),)

    def copy_block(self, copy: Copy) -> None:
        for part in self.cache_parts:
            if copy.group in part.groups:
                part.kernels.cache.copy_block(part.of(copy.group), copy.source, copy.target)

    @property
    def is_unpaged(self) -> bool:
        """Whether it keeps a cache of its own, which holds one sequence."""
        return bool(self.fallback and self.fallback.unpaged_because)


class _Source:
    """A checkpoint and its program, before any weight is read."""

    def __init__(self, config: EngineConfig, folder: Path, predicts: bool = False) -> None:
        self.folder, self.checkpoint = folder, open_checkpoint(folder, config.load_format)
        layout = read_layout(folder, self.checkpoint.names, config.max_model_len, predicts)
        warn_of_unused(self.checkpoint, layout)
        layout = separate_unlike_parts(self.checkpoint, layout, config.load_in_low_bit)
        self.layout = with_pooling_formats(self.checkpoint, layout, config.load_in_low_bit)
        self.takes_adapters = config.enable_lora and not layout.pooling
        self.adapter_bytes = usual_adapter_bytes(layout, config) if self.takes_adapters else 0
        self.sizes = lru_cache(partial(bytes_by_format, self.checkpoint, self.layout.weights))
        self.formats = tuple(self.sizes(config.load_in_low_bit))


def weight_bytes(config: EngineConfig, folder: Path) -> int:
    """What the weights will take, with a vision tower's and adapters', without reading any."""
    if uses_fallback(config, folder):
        from treadle.engine.fallback.weights import open_module  # slow to import

        return sum(open_module(config, folder).sizes(config.load_in_low_bit).values())
    source = _Source(config, folder)
    sizes = source.sizes(config.load_in_low_bit)
    tower, _ = find_tower(config, folder, source.checkpoint, next(iter(sizes)))
    return sum(sizes.values()) + (tower.size if tower else 0) + source.adapter_bytes


def load_model(
    config: EngineConfig, folder: Path, memory: int | None = None, share: Share | None = None
) -> Model:
    """`memory` is what its placement among engines allows, and `share` what other models leave."""
    if uses_fallback(config, folder):
        from treadle.engine.fallback.loading import load_fallback  # slow to import

        return load_fallback(config, folder, memory, share)
    source = _with_prediction_head(config, folder) or _Source(config, folder)
    ops = {type(op) for op in source.layout.program.ops}
    ops |= {AdaptedLinear} if source.takes_adapters else set()
    opened = open_backend(config, memory, share, source.formats, ops)
    choice, cards = opened[0][0], [(choice.device, kernels) for choice, kernels in opened]
    may_draft = choice.device.batch_invariant and len(cards) == 1
    if source.layout.prediction and not may_draft:
        source = _Source(config, folder)
    return _place(config, source, choice.plugin.name, cards, choice.cache_dtype)


def open_backend(
    config: EngineConfig,
    memory: int | None,
    share: Share | None,
    formats: tuple[str, ...],
    ops: set[type[Op]],
) -> list[tuple[Choice, Kernels]]:
    """The chosen device, or several cards, with no more memory than `memory` and `share` allow."""
    nodes = choose_nodes(config.tensor_parallel_size)
    threads, why_threads = choose_threads(cpus={cpu for n in nodes for cpu in n.cpus} or None)
    if config.threads:
        threads, why_threads = config.threads, "set by --threads"
    plugins = load_plugins(config.backend, config.backend_options)
    opened = start_backend(config, plugins, threads, formats=formats, ops=ops)
    first, whole = opened[0][0], joined([choice.device for choice, _ in opened])
    _log.info(
        "Backend: %s on %s, tier %s (%s)", first.plugin.name, whole.name, whole.tier, first.reason
    )
    if is_card(whole) and config.tensor_parallel_size > 1:
        _log.info(
            "On GPUs, %s is taken as --pipeline-parallel-size %d: each card holds whole layers",
            *(config.split_flags, config.cards),
        )
    elif len(nodes) > 1:
        numbers = ", ".join(str(node.number) for node in nodes)
        why_threads += f"; the model is split among NUMA nodes {numbers}"
    _log.info("Threads: %d (%s)", threads, why_threads)

    def limited(device: Device) -> Device:
        most = memory
        if share and (device.is_integrated or not is_card(device)):
            most = min(memory or share.host, share.host)
        elif share:
            own = replace(share, least=share.least * device.memory // max(1, whole.memory))
            most = own.of_card(device.memory, config.gpu_memory_utilization)
        return device if most is None else replace(device, memory=min(most, device.memory))

    return [(replace(choice, device=limited(choice.device)), each) for choice, each in opened]


def _with_prediction_head(config: EngineConfig, folder: Path) -> _Source | None:
    """The source with its head, if the settings take one. Only `mtp` insists that it has one."""
    method = config.speculative_method
    if method not in ("auto", "mtp") or config.draft_config:
        return None
    try:
        source = _Source(config, folder, predicts=True)
    except TreadleError as error:
        if method == "mtp":
            raise
        source = _Source(config, folder)  # this raises, unless the fault was in the head alone
        _log.warning("The model's prediction head is not used. %s", error)
    if method == "mtp" and not source.layout.prediction:
        raise TreadleError(
            "--speculative-method is mtp, and this checkpoint has no prediction head that Treadle "
            "knows. Leave the flag out, or use a Qwen3.5 checkpoint that kept its head."
        )
    return source


def load_beside(model: Model, config: EngineConfig, folder: Path) -> Model:
    """Another model on the same open backend, in the memory that the first one leaves.

    It reads the same sequences, so its context is no longer, and its cache holds about as many.
    """
    source, device = _Source(config, folder), replace(model.device, memory=model.spare_memory)
    require_generation(source.layout.pooling, "A draft")
    context = min(source.layout.context, model.limits.max_model_len)
    source.layout = replace(source.layout, context=context)
    sequences = math.ceil(model.blocks * model.cache_shape.block_size / context)
    config = replace(config, max_num_seqs=max(1, min(config.max_num_seqs, sequences)))
    for format in source.formats:
        if loaded_format(format, device) not in device.formats:
            raise TreadleError(
                f"{config.model} has weights in {format}, which the {model.backend} backend lacks. "
                "Use another file of it."
            )
    return _place(config, source, model.backend, [(device, model.kernels)], model.cache_dtype)


def _place(
    config: EngineConfig,
    source: _Source,
    backend: str,
    cards: list[tuple[Device, Kernels]],
    cache_dtype: str,
) -> Model:
    checkpoint, layout = source.checkpoint, source.layout
    device = joined(devices := [device for device, _ in cards])
    wholes = [
        Executable(kernels, layout, cache_dtype, config.max_model_len, source.takes_adapters)
        for _, kernels in cards
    ]
    disk_key = model_key(config, source.folder, checkpoint, layout, wholes[0], backend, device)
    size, weight_format = fit_weights(config, device, source.sizes)
    main_format = weight_format.split()[0]
    tower, no_images_because = find_tower(config, source.folder, checkpoint, main_format)
    if tower:
        disk_key = disk_key and tower.added_to(disk_key)
        most = max(config.max_num_batched_tokens, tower.vision.longest_span)  # it is never cut
        config = replace(config, max_num_batched_tokens=most)
    fit, costs = partial(fit_cache, config, device), cache_costs(wholes[0])
    keeps_adapters = not is_card(device) or AdaptedLinear in wholes[0].kernels.ops
    shortfalls = [step_shortfall(config, card) for card in devices]
    for_images = tower.size + size * device.copies_weights if tower else 0
    wanted = Aside(sum(shortfalls), source.adapter_bytes if keeps_adapters else 0, for_images)
    aside = set_aside(config, device, size, costs, wanted)
    executable: Executable | Pipeline = wholes[0]
    loader: Loader = executable.kernels.weights
    shares: tuple[CardShare, ...] = ()
    if len(cards) == 1:
        taken = size + aside.steps + aside.adapters
        plan = fit(taken + aside.images, layout.context, costs, cache_dtype)
        spare, own_weights = device.memory - taken - plan.size, size
    else:
        for_tower = tower.size if tower and aside.images else 0
        by_layers = aside.adapters + aside.images - for_tower
        free = [
            by_layers * card.memory // device.memory + aside.steps * own // max(1, wanted.steps)
            for card, own in zip(devices, shortfalls, strict=True)
        ]
        free[0] += for_tower
        split = Split(config, devices, free, wholes, checkpoint, layout)
        plan = fit(sum(split.weights), layout.context, costs, cache_dtype, split.holds)
        split.log(plan.shape)
        executable, loader, shares = split.pipeline, split.pipeline.load, split.shares(plan.shape)
        own_weights = shares[0].weight_bytes
        spare = devices[0].memory - own_weights - shares[0].cache_bytes  # for a tower
    weights = load_converted(config, source.folder, checkpoint, layout, loader)
    caches = executable.allocate(plan.shape.blocks, plan.shape.state_slots)
    step, why = executable.step(weights, caches), executable.interpreted_because
    _log.info("Step: %s", f"interpreted, since {why}" if why else "compiled")
    reopen = partial(open_checkpoint, source.folder, config.load_format)
    targets = AdapterTargets(layout, checkpoint, reopen) if source.takes_adapters else None
    tower_room = max(0, spare - own_weights * device.copies_weights)
    images = ImageModel(tower, executable, weights, caches, tower_room) if tower else None
    if images and "image" in config.limit_mm_per_prompt and (fault := images.load()):
        images, no_images_because = None, fault
    for_short = executable.step_of(layout.for_short, weights, caches) if layout.for_short else None
    most_images = config.max_images if images else 0
    return Model(
        device=device,
        kernels=executable.kernels,
        cards=shares,
        step=step,
        interpreted_because=why,
        caches=caches,
        cache_shape=plan.shape,
        limits=Limits(plan.context, layout.vocab_size, most_images, no_images_because),
        backend=backend,
        folder=source.folder,
        prediction_step=executable.prediction_step(weights, caches),
        pooling=layout.pooling,
        step_for_short=for_short,
        disk_key=disk_key,
        adapter_targets=targets,
        spare_memory=spare,
        images=images,
        weight_format=weight_format,
        cache_dtype=cache_dtype,
    )


def warm_up(model: Model) -> float:
    """Runs every op, so that a broken kernel stops the start.

    Returns the seconds that a token takes in a large batch.
    """
    require_generation(model.pooling, "This")
    large = min(WARM_UP_TOKENS, model.limits.max_model_len)
    try_batch(model, 1)  # kernels change their method with the size of the batch
    start = time.perf_counter()
    try_batch(model, large)
    return (time.perf_counter() - start) / large


def try_batch(model: Model, tokens: int) -> Tensor:
    """The logits after a fixed prompt of this length. It overwrites the cache."""
    prompt = [token % model.limits.vocab_size for token in range(tokens)]
    sequence = Sequence(Job(id=0, prompt=prompt, max_tokens=1, temperature=1, top_p=0.9))
    scheduler = Scheduler(CacheManager(model.cache_shape), 1, lambda _: tokens)
    scheduler.add(sequence)
    slices = scheduler.schedule().slices
    try:
        logits = model.step(make_batch(slices, model.cache_shape.block_size))
        [[draw]] = draw_tokens(slices, logits, model.kernels.sampler)
        for group, blocks in enumerate(model.cache_shape.blocks):
            model.copy_block(Copy(group, 0, min(1, blocks - 1)))
    except Exception as error:
        raise TreadleError(
            f"The backend failed its start-up test on {tokens} tokens ({describe(error)}). "
            "Reinstall it, or choose another with --backend."
        ) from error
    if draw.token < 0:
        raise TreadleError(
            f"The model gave non-finite logits in its start-up test on {tokens} tokens. "
            "Check the checkpoint, or try --kv-cache-dtype bfloat16, which has a wider range."
        )
    return logits
