"""The few checks that run at every start, before any weight is loaded."""

from collections.abc import Callable, Sequence
from functools import partial

from treadle.contract import attention, matmul, ops, sampler, step
from treadle.contract.judging import explain
from treadle.contract.small_model import usual_model
from treadle.contract.threads import one_torch_thread
from treadle.host.kernels import Kernels
from treadle.host.signatures import SkewError


def self_test(
    kernels: Kernels, dtype: str, format: str, cache_dtype: str, other_formats: Sequence[str] = ()
) -> None:
    tests: dict[str, Callable[[], None]] = {
        **{
            f"matmul in {each}": partial(matmul.one_token_and_many, kernels, each, dtype)
            for each in (format, *other_formats)
        },
        "cache.write and attention": lambda: attention.written_slots(kernels, cache_dtype, dtype),
        "attention": lambda: attention.decode_and_prefill(kernels, cache_dtype, dtype),
        "capped attention": lambda: attention.soft_cap(kernels, cache_dtype, dtype),
        "sampler": lambda: sampler.every_setting(kernels, vocabulary=101, repeats=1),
        "small ops": lambda: ops.against_the_formula(kernels, format, cache_dtype, dtype),
        "step": lambda: step.against_the_reference(
            kernels, usual_model(format), format, cache_dtype, dtype
        ),
    }
    for op, test in tests.items():
        try:
            with one_torch_thread():
                test()
        except Exception as error:
            raise SkewError(f"it failed the self-test of {op}: {explain(error)}") from None
