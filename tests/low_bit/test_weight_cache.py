"""Converted weights are kept on disk, and whatever happens to them, the answer is the same."""

import json
import os
import resource
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file

from treadle import TreadleError
from treadle.config import EngineConfig
from treadle.engine.conversion import load_converted
from treadle.models.families import read_layout
from treadle.models.loading import open_checkpoint
from treadle.runtime.reference import CanonicalWeights

LIMIT = "TREADLE_WEIGHT_CACHE_SIZE"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv(LIMIT)
    return tmp_path / "cache" / "treadle" / "weights"


@pytest.fixture
def start(caplog):
    """Loads a model. Returns whether it was converted, and a digest of its weights."""
    caplog.set_level("INFO", "treadle")

    def run(folder, format="rot_int4", loader=None, **settings):
        caplog.clear()
        checkpoint = open_checkpoint(folder)
        config = EngineConfig(model="", load_in_low_bit=format, **settings)
        layout = read_layout(folder, checkpoint.names)
        weights = load_converted(config, folder, checkpoint, layout, loader or CanonicalWeights())
        values = (w if torch.is_tensor(w) else w.dequantize() for w in weights.values())
        return "Converting" in caplog.text, hash(tuple(v.numpy().tobytes() for v in values))

    return run


@pytest.mark.parametrize("format", ["rot_int4", "rot_int8"])
def test_a_second_start_reads_the_same_weights(start, original, cache, format):
    is_converted, weights = start(original, format)
    assert is_converted
    assert start(original, format) == (False, weights)
    assert len(list(cache.iterdir())) == 1


def test_a_damaged_entry_is_made_again(start, original, cache, caplog):
    _, weights = start(original)
    (entry,) = cache.iterdir()
    good = entry.read_bytes()
    start(original, "rot_int8")
    (other,) = set(cache.iterdir()) - {entry}
    places = (0, 7, 9, 14, len(good) // 2, len(good) - 1)
    flipped = [good[:at] + bytes([good[at] ^ 16]) + good[at + 1 :] for at in places]
    for bad in (*flipped, b"", good[:-1], bytes(len(good)), other.read_bytes()):
        entry.write_bytes(bad)
        assert start(original) == (True, weights)
        assert "is damaged" in caplog.text
        assert entry.read_bytes() == good


def test_other_weights_or_settings_are_converted_anew(start, original, tmp_path):
    folder = shutil.copytree(original, tmp_path / "copy")
    seen, file = {start(folder)[1]}, folder / "model.safetensors"
    before, tensors = file.stat(), load_file(original / file.name)
    save_file({name: -tensor for name, tensor in tensors.items()}, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    seen.add(start(folder)[1])
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"silu"', '"relu"'))
    seen.add(start(folder)[1])
    assert len(seen) == 3


def test_a_tokenizer_from_elsewhere_counts_by_its_contents(start, original, tmp_path):
    other = shutil.copytree(original, tmp_path / "other")
    _, before = start(original, tokenizer=str(other))
    assert start(original, tokenizer=str(other)) == (False, before)
    contents = json.loads((other / "tokenizer.json").read_text())
    contents["normalizer"] = {"type": "Lowercase"}
    (other / "tokenizer.json").write_text(json.dumps(contents))
    is_converted, after = start(original, tokenizer=str(other))
    assert is_converted
    assert after != before


def test_two_starts_at_once_keep_to_the_limit(start, original, cache, monkeypatch):
    start(original, "rot_int8")
    (entry,) = cache.iterdir()
    monkeypatch.setenv(LIMIT, str(limit := int(1.3 * entry.stat().st_size)))
    entry.unlink()

    class Overtaken(CanonicalWeights):
        def load(self, weight):
            if not entry.exists():
                start(original, "rot_int8")
            return super().load(weight)

    start(original, loader=Overtaken())
    assert 0 < sum(path.stat().st_size for path in cache.iterdir()) <= limit


def test_the_entries_used_longest_ago_make_room(start, original, cache, tmp_path, monkeypatch):
    first, second, third = (shutil.copytree(original, tmp_path / name) for name in "abc")
    start(first)
    size = next(cache.iterdir()).stat().st_size
    monkeypatch.setenv(LIMIT, str(int(2.5 * size)))
    converted = [start(folder)[0] for folder in (second, first, third, first, second)]
    assert converted == [True, False, True, False, True]
    assert len(list(cache.iterdir())) == 2


def test_nothing_is_kept_beyond_the_limit(start, original, cache, monkeypatch, caplog):
    monkeypatch.setenv(LIMIT, "1kB")
    assert start(original) == start(original)
    assert f"Raise {LIMIT}" in caplog.text
    assert not cache.exists()
    monkeypatch.setenv(LIMIT, "plenty")
    with pytest.raises(TreadleError, match=f"{LIMIT}: 'plenty' is not a size"):
        start(original)


def test_a_cache_that_cannot_be_written_only_costs_time(start, original, cache, caplog):
    wanted = start(original)
    shutil.rmtree(cache)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))  # as a disk that fills up
    try:
        assert start(original) == wanted
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "cannot be kept" in caplog.text
    cache.rmdir()  # which shows that nothing was left in it
    cache.touch()
    assert start(original) == wanted
    assert "cannot be kept" in caplog.text


def test_an_interrupted_start_leaves_nothing(start, original, cache):
    class Interrupted:
        def load(self, weight):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        start(original, loader=Interrupted())
    assert not any(cache.iterdir())
