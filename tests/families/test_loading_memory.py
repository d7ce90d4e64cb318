"""Loading holds little beyond the weights, however large the tensors of a checkpoint are."""

import re
from pathlib import Path

import safetensors.torch
import torch
import transformers

from tests.support import backends, families, models
from treadle.models.families import read_layout
from treadle.models.loading import load_weights, open_checkpoint
from treadle.models.planning import bytes_by_format

MB = 10**6


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_a_stack_of_experts_is_never_held_whole(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_experts": 64, "moe_intermediate_size": 4096}
    config = models.small_config("qwen3_moe", **families.SMALL["qwen3_moe"][1] | sizes)
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    config.save_pretrained(tmp_path)
    tensors = {name: torch.ones(t.shape, dtype=torch.bfloat16) for name, t in shapes.items()}
    assert max(tensor.nbytes for tensor in tensors.values()) > 100 * MB
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    del tensors

    loader, checkpoint = (
        backends.kernels("cpu_native", threads=1).weights,
        open_checkpoint(tmp_path),
    )
    sources = read_layout(tmp_path, checkpoint.names).weights
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident("VmRSS")
    assert load_weights(checkpoint, sources, "sym_int8", loader).keys() == sources.keys()
    weights = sum(bytes_by_format(checkpoint, sources, "sym_int8").values())
    assert resident("VmHWM") - before < weights + 80 * MB
