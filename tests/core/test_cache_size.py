"""How the cache's memory is divided among full attention, windows and recurrent states."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle import TreadleError
from treadle.config import EngineConfig
from treadle.engine.cache.size import CacheCosts, check_weights_fit, plan_cache
from treadle.engine.speculation.lookup import MOST_ROWS

GB = 10**9
# Qwen3.6-35B-A3B's and Gemma 3 27B's, in float16.
HYBRID = CacheCosts(block_size=32, block_bytes=(655_360,), windows=(None,), state_bytes=65_863_680)
WINDOWED = CacheCosts(block_size=32, block_bytes=(2_621_440, 13_631_488), windows=(None, 1024))
ALL_WINDOWED = CacheCosts(block_size=32, block_bytes=(4_194_304,), windows=(4096,))


def plan(costs, context, spare=60 * GB, **settings):
    return plan_cache(EngineConfig(model="", **settings), context, spare + GB, GB, costs)


def test_a_hybrid_has_its_whole_context_and_states_for_many_sequences():
    result = plan(HYBRID, 262_144)
    assert result.context == 262_144
    assert result.shape.state_slots >= 3 * 16


def test_in_little_memory_the_context_gives_way_to_a_few_sequences():
    result = plan(HYBRID, 262_144, kv_cache_memory="2GB")
    assert 60_000 < result.context < 100_000
    assert result.shape.state_slots >= 8


def test_a_long_context_that_is_asked_for_leaves_states_for_snapshots_or_says_so(caplog):
    assert plan(HYBRID, 262_144, spare=8 * GB, max_model_len=262_144).shape.state_slots >= 12
    assert not caplog.text
    assert plan(HYBRID, 262_144, kv_cache_memory="5.6GB", max_model_len=262_144).context == 262_144
    assert "only 3 recurrent states" in caplog.text


def test_a_lone_sequences_draft_leaves_room_for_its_snapshots():
    in_use, snapshots = 1 + MOST_ROWS, 9
    assert plan(HYBRID, 32_768, max_num_seqs=1).shape.state_slots >= in_use + snapshots


def test_a_quantized_file_that_does_not_fit_is_told_of_a_smaller_one():
    def refuse(memory):
        check_weights_fit(EngineConfig(model=""), memory, False, lambda _: {"sym_int8": 37 * GB})

    with pytest.raises(TreadleError, match=r"Use a file in Q4_K_M.*about 21\.6 GB"):
        refuse(30 * GB)
    with pytest.raises(TreadleError, match="use a smaller model"):
        refuse(16 * GB)


def test_windowed_layers_do_not_grow_with_the_context():
    short, long = (plan(WINDOWED, n, max_num_seqs=1) for n in (8192, 131_072))
    assert long.context == 131_072
    assert max(short.shape.blocks[1], long.shape.blocks[1]) < 5000 // 32
    assert long.size < 131_072 // 32 * sum(WINDOWED.block_bytes) / 5
    assert plan(ALL_WINDOWED, 10**6, kv_cache_memory="1GB").context == 10**6


@given(
    costs=st.sampled_from([HYBRID, WINDOWED, ALL_WINDOWED]),
    context=st.integers(1, 300_000),
    size=st.integers(1, 20 * GB),
    sequences=st.integers(1, 200),
    is_asked_for=st.booleans(),
)
def test_the_cache_holds_one_context_within_its_size(costs, context, size, sequences, is_asked_for):
    settings = {"max_num_seqs": sequences, "max_model_len": context if is_asked_for else None}
    try:
        result = plan(costs, context, kv_cache_memory=size, **settings)
    except TreadleError:
        assert is_asked_for or size < 2 * (sum(costs.block_bytes) + costs.state_bytes)
        return
    assert result.size <= size
    assert result.shape.longest_sequence >= result.context
    assert result.context == context or not is_asked_for
    assert result.shape.state_slots >= (2 if costs.state_bytes else 0)
