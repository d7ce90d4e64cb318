"""The model must fault where the processor does, or passing on it would prove little."""

import subprocess
from pathlib import Path

import pytest

SETUP = "c[0] = 1; for (int i = 0; i < 3; i++) c[16 + 2 * i] = 64, c[48 + i] = 16;"
LOAD = "_tile_loadconfig(c);"
CASES = {
    "": LOAD + "_tile_dpbsud(0, 1, 2);",
    "palette": "c[0] = 2;" + LOAD,
    "reserved": "c[5] = 1;" + LOAD,
    "only 8 tiles": "c[32] = 4; c[56] = 1;" + LOAD,
    "at most 16 by 64": "c[48] = 17;" + LOAD,
    "or neither": "c[48] = 0;" + LOAD,
    "not configured": LOAD + "_tile_release(); _tile_zero(0);",
    "three different": LOAD + "_tile_dpbsud(0, 1, 1);",
    "do not fit": "c[50] = 8;" + LOAD + "_tile_dpbf16ps(0, 1, 2);",
}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    branches = "".join(f"if (n == {n}) {{ {code} }}" for n, code in enumerate(CASES.values()))
    main = f"int n = std::atoi(v[1]); unsigned char c[64] = {{}}; {SETUP} {branches}"
    path = tmp_path_factory.mktemp("amx") / "program"
    source = f'#include "amx_model.h"\nint main(int, char** v) {{ {main} }}'
    command = ["c++", "-std=c++20", "-I", Path(__file__).parent, "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.mark.parametrize(("number", "rule"), list(enumerate(CASES)))
def test_each_rule_is_enforced(program, number, rule):
    result = subprocess.run(
        [program, str(number)], capture_output=True, text=True, cwd=program.parent
    )
    assert (result.returncode != 0) == bool(rule)
    assert rule in result.stderr
