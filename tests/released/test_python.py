"""The released names and signatures. They may gain neighbours, and may never go or change."""

import os
import subprocess
import sys
from itertools import permutations

import pytest

import treadle
from tests.released import surface
from treadle import backend

RELEASED = surface.recorded("python")
OPS = RELEASED["ops"]


@pytest.mark.parametrize("module", surface.MODULES)
def test_names_and_signatures(module):
    assert surface.breaks(RELEASED[module], surface.describe_module(module), module) == []


def test_the_ops_have_exactly_their_fields_and_activations():
    """A plugin that compiles would ignore a new field, and give a wrong answer."""
    assert len(OPS) == 17
    assert {name: surface.describe_op(name) for name in OPS} == OPS


def test_no_op_can_be_taken_for_a_released_one():
    exported = {name: getattr(backend, name) for name in backend.__all__}
    classes = {name: value for name, value in exported.items() if isinstance(value, type)}
    pairs = [(name, op) for name, op in permutations(classes, 2) if op in OPS]
    assert [(name, op) for name, op in pairs if issubclass(classes[name], classes[op])] == []


def test_llms_settings(tmp_path):
    """Settings are checked first, so with good ones the error is about the missing model."""

    def error(**settings):
        with pytest.raises((treadle.TreadleError, TypeError)) as caught:
            treadle.LLM(tmp_path / "missing", **settings)
        return str(caught.value)

    missing = error()
    assert missing not in (error(no_such_setting=1), error(dtype="no such type"))
    for name, values in RELEASED["LLM settings"].items():
        for value in values:
            assert error(**{name: value}) == missing, (name, value)


def test_a_bad_requests_error_has_its_attributes():
    error = treadle.InvalidRequestError("Too many.", "n", "too_many")
    assert (str(error), error.field, error.code) == ("Too many.", "n", "too_many")


def test_importing_turns_the_hubs_telemetry_off():
    name = "HF_HUB_DISABLE_TELEMETRY"
    environment = {key: value for key, value in os.environ.items() if key != name}
    program = f"import os, treadle; assert os.environ[{name!r}] == '1'"
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)


def released(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("later", "is_break"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2, **more: None, False),
        (lambda a, b=1: None, True),
        (lambda z, b=1, *, c=2: None, True),
        (lambda a, b=9, *, c=2: None, True),
        (lambda a, d=0, b=1, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(later, is_break):
    old = surface.describe({"f": released})
    assert bool(surface.breaks(old, surface.describe({"f": later, "g": later}))) == is_break
    assert surface.breaks(old, surface.describe({"g": later})) == ["/f is gone"]
