"""Opens the best backend that passes the few checks which run at every start."""

import logging
from collections.abc import Callable, Sequence, Set
from functools import partial

from treadle.backend import ALL_FORMATS, Op, Setup
from treadle.config import EngineConfig
from treadle.contract import attention, later_ops, matmul, sampler, step
from treadle.contract.assertions import explain, one_torch_thread
from treadle.contract.op_model import Trial
from treadle.contract.ops import against_the_formula
from treadle.contract.small_model import usual_model
from treadle.errors import TreadleError
from treadle.models.planning import default_format
from treadle.resources import choose_nodes
from treadle.runtime.kernels import Kernels, loaded_format, open_kernels
from treadle.runtime.plugins import Plugin, SkewError, as_unavailable
from treadle.runtime.selection import Choice, check_split, choose_cards, is_card, rank_backends

_log = logging.getLogger(__name__)


def start_backend(
    config: EngineConfig,
    plugins: Sequence[Plugin],
    threads: int,
    warn: Callable[[str], None] = _log.warning,
    formats: Sequence[str] = (),
    ops: Set[type[Op]] = frozenset(),
) -> list[tuple[Choice, Kernels]]:
    """One device, unless the model is to be split among cards.

    Only what the settings leave to `auto` is ever given up for the next best.
    `formats` and `ops` are the model's, where there is a model.
    """
    formats = formats or (default_format(config.load_in_low_bit),)
    ranked, failure = rank_backends(config, plugins, formats, ops), ""
    for best in ranked:
        if failure:
            warn(failure)
        if is_card(best.device):
            choices, nodes = choose_cards(config, ranked, best), choose_nodes(1)
        else:
            choices, nodes = [best], choose_nodes(config.tensor_parallel_size)
            check_split(config, best, nodes, threads)
        started = []
        for choice in choices:
            setup = Setup(
                device=choice.device,
                threads=threads,
                dtype=config.dtype,
                options=config.backend_options,
                nodes=nodes,
            )
            try:
                kernels = open_kernels(choice.plugin, setup)
                loaded = list(dict.fromkeys(loaded_format(each, choice.device) for each in formats))
                self_test(kernels, config.dtype, loaded, choice.cache_dtype, ops)
            except Exception as error:
                failure = choice.plugin.explain(as_unavailable(error, choice.device.tier))
                break
            started.append((choice, kernels))
        else:
            return started
        if len(choices) > 1:  # the cards that are left would be too few, or too small
            failure = f"On {choice.device.name}: {failure}"
            break
    # Outside the handler: the plugin's exception, which may hold tensors, is not chained.
    raise TreadleError(failure)


def self_test(
    kernels: Kernels, dtype: str, formats: Sequence[str], cache_dtype: str, ops: Set[type[Op]]
) -> None:
    format = formats[0]
    # In the usual model's short rows, one scale for a token leaves an int8 cache no room to err.
    model = "wide" if ALL_FORMATS[format].is_rotated else usual_model(format)
    tests: dict[str, Callable[[], None]] = {
        **{
            f"matmul in {each}": partial(matmul.one_token_and_many, kernels, each, dtype)
            for each in formats
        },
        "cache.write and attention": lambda: attention.written_slots(kernels, cache_dtype, dtype),
        "attention": lambda: attention.decode_and_prefill(kernels, cache_dtype, dtype),
        "capped attention": lambda: attention.soft_cap(kernels, cache_dtype, dtype),
        "sampler": lambda: sampler.every_setting(kernels, vocabulary=101, repeats=1),
        "small ops": lambda: against_the_formula(kernels, format, cache_dtype, dtype),
        "step": lambda: step.against_the_reference(kernels, model, format, cache_dtype, dtype),
        **{
            case.name: partial(case.body, Trial(kernels, format, cache_dtype, dtype))
            for case in later_ops.CASES
            if case.op in ops & kernels.ops
        },
    }
    for op, test in tests.items():
        try:
            with one_torch_thread():
                test()
        except Exception as error:
            raise SkewError(f"it failed the self-test of {op}: {explain(error)}") from None
