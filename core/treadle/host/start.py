"""Opens the best backend that passes its self-test."""

import logging
from collections.abc import Callable, Sequence

from treadle.backend import Setup
from treadle.checkpoints.planning import default_format
from treadle.config import EngineConfig
from treadle.contract.self_test import self_test
from treadle.errors import TreadleError
from treadle.host.kernels import Kernels, open_kernels
from treadle.host.plugin import Plugin, as_unavailable
from treadle.host.selection import Choice, rank_backends

_log = logging.getLogger(__name__)


def start_backend(
    config: EngineConfig,
    plugins: Sequence[Plugin],
    threads: int,
    warn: Callable[[str], None] = _log.warning,
    formats: Sequence[str] = (),
) -> tuple[Choice, Kernels]:
    """Only what the settings leave to `auto` is ever given up for the next best.

    `formats` are those of the model's weights, where there is a model.
    """
    formats = formats or (default_format(config.load_in_low_bit),)
    failure = ""
    for choice in rank_backends(config, plugins, formats):
        if failure:
            warn(failure)
        setup = Setup(
            device=choice.device,
            threads=threads,
            dtype=config.dtype,
            options=config.backend_options,
        )
        try:
            kernels = open_kernels(choice.plugin.hooks, setup)
            self_test(kernels, config.dtype, formats[0], choice.cache_dtype, formats[1:])
        except Exception as error:
            failure = choice.plugin.explain(as_unavailable(error, choice.device.tier))
        else:
            return choice, kernels
    # Outside the handler: the plugin's exception, which may hold tensors, is not chained.
    raise TreadleError(failure)
