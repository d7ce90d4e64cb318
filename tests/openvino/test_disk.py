"""Compiled models and mapped weights."""

import os
from pathlib import Path

import pytest
import torch

from tests.support import backends
from treadle.backend import Caches, CacheSpec, Embed, Linear, Op, Program, Weight
from treadle.contract.inputs import Span
from treadle.contract.small_model import lay_out_model
from treadle.contract.step import SmallModel
from treadle_openvino.disk_cache import DiskCache, default_folder
from treadle_openvino.mapping import FileMapper


def test_a_compiled_model_is_reused_until_one_weight_changes():
    kernels = backends.kernels("openvino", threads=2)
    cache = kernels.cache.allocate(
        CacheSpec(layers=1, kv_heads=1, head_size=16, dtype="float16"), 1
    )
    ops = Embed(weight="w", outputs=("x",)), Linear(weight="w", inputs=("x",), outputs=("y",))
    values = torch.ones(50_000, 256)

    def last_logit():
        weights = {"w": kernels.weights.load(Weight(format="fp32", codes=values))}
        step = kernels.compile(Program(ops=ops), weights, Caches(groups=(cache,)))
        assert step.stages[-1].compiled.get_property("LOADED_FROM_CACHE")
        return step(backends.batch_of(32, ([0, 0], 0, [0])))[0, -1]

    def blobs():
        return {path: path.stat().st_mtime_ns for path in default_folder().rglob("*.blob")}

    assert last_logit() == 256
    first = blobs()
    assert last_logit() == 256
    assert blobs() == first
    values[-1, -1] = 2
    assert last_logit() == 257
    assert len(blobs()) == 2


def test_the_graphs_of_a_soft_capped_model_come_back_from_disk(monkeypatch):
    monkeypatch.setattr("treadle_openvino.compiling._SMALLEST_CACHED_BYTES", 0)
    layout = lay_out_model("like Gemma")
    cached, plain = (
        SmallModel(backends.kernels(name, None, 1, "float32"), layout, "fp32", "float32", True)
        for name in ("openvino", "reference")
    )
    graphs = [stage.compiled for stage in cached._step.stages if not isinstance(stage, Op)]
    assert [graph.get_property("LOADED_FROM_CACHE") for graph in graphs] == [True] * 3
    spans = [Span(0, 0, 50)]
    torch.testing.assert_close(cached.run(spans), plain.run(spans), rtol=0, atol=1e-4)


def test_openvino_still_cannot_reload_paged_attention_on_the_cpu():
    """When this fails, remove `can_reload` from compile_models."""
    from treadle_openvino.library import ov

    model = SmallModel(
        backends.kernels("openvino"), lay_out_model("even"), "fp32", "float16", compiled=True
    )
    compiled = model._step.stages[-1].compiled
    with pytest.raises(RuntimeError, match="k_head_size and num_k_heads are required"):
        ov.Core().import_model(compiled.export_model(), "CPU")


def test_the_least_recently_used_entry_makes_room(tmp_path):
    cache = DiskCache(tmp_path, limit=250)

    def store(name, size=100):
        return cache.entry(name, size, lambda folder: (folder / "blob").write_bytes(bytes(size)))

    for age, name in enumerate("ab"):
        os.utime(store(name), (age, age))
    kept = {store("a"), store("c")}
    assert store("d", size=251) is None
    assert set(tmp_path.iterdir()) == kept


def test_a_weight_moves_to_a_file_that_has_no_name(tmp_path):
    tensor = torch.randn(512, 512).bfloat16()
    mapped = FileMapper(tmp_path)(tensor)
    assert torch.equal(mapped, tensor)
    assert list(tmp_path.iterdir()) == []
    if (maps := Path("/proc/self/maps")).exists():
        [line] = [line for line in maps.read_text().splitlines() if str(tmp_path) in line]
        assert int(line.partition("-")[0], 16) == mapped.data_ptr()


def test_an_unwritable_folder_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    folder, tensor = tmp_path / "file" / "below", torch.ones(512, 512)
    mapper = FileMapper(folder)
    assert mapper(tensor) is mapper(tensor) is tensor
    assert DiskCache(folder, 100).entry("a", 1, print) is None
    assert ["cache_dir=" in record.message for record in caplog.records] == [True, True]
