import argparse

import pytest
import torch

from tests.support.models import PROSE, save_model
from treadle_api.commands import evaluate as eval_command
from treadle_api.commands import quantize as quantize_command


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    # 168 columns leave a short last group.
    folder = tmp_path_factory.mktemp("original")
    return save_model(folder, "qwen2", intermediate_size=168, tie_word_embeddings=True)


@pytest.fixture(scope="package")
def prose(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "prose.txt"
    path.write_text(PROSE)
    return path


@pytest.fixture
def treadle(monkeypatch):
    """Runs a command in this process, and lets its errors through."""
    commands = {"quantize": quantize_command, "eval": eval_command}
    for module in commands.values():
        monkeypatch.setattr(module, "log_to_stderr", lambda: None)

    def run(name, *arguments):
        parser = argparse.ArgumentParser()
        commands[name].add_arguments(parser)
        assert commands[name].run(parser.parse_args([*map(str, arguments), "--threads=1"])) == 0

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)
