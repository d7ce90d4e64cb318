"""A plugin that was written for the release keeps working. test_server.py serves with it."""

import ast
from dataclasses import dataclass

import pytest

from tests.released import third_party
from tests.released.test_saved_models import errors
from treadle.backend import Op, Program, Setup
from treadle.contract import checks


def test_it_imports_only_the_backend_module():
    tree = ast.parse((third_party.SOURCE / "treadle_version_one.py").read_text())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    modules = {getattr(node, "module", name.name) for node in imports for name in node.names}
    assert {name for name in modules if name.startswith("treadle")} == {"treadle.backend"}


@pytest.mark.parametrize("compile", ["on", "off"])
def test_it_gives_the_released_logprobs_compiled_or_not(version_one, compile):
    settings = {"backend_options": {"compile": compile}, "dtype": "float32"}
    assert errors("qwen2-gptq-act-order", backend=version_one, **settings).max() < 1e-4


def test_it_declines_an_op_that_it_does_not_know(version_one):
    import treadle_version_one as plugin

    @dataclass(frozen=True, kw_only=True)
    class Later(Op):
        pass

    [device] = plugin.treadle_probe({}).devices
    runtime = plugin.treadle_open(Setup(device=device, threads=1))
    assert plugin.treadle_compile(runtime, Program(ops=(Later(),)), {}, None) is None


def test_it_passes_the_first_check_of_each_kind(version_one):
    """.ci/released-plugin installs it with pip, and runs them all."""
    kinds = {check.name.partition(":")[0]: check for check in reversed(checks(version_one))}
    assert {"matmul", "attention", "sampler", "step"} <= kinds.keys()
    for check in kinds.values():
        check.run()
