"""Where `treadle quantize` cannot write, and what it saves for --tokenizer."""

import contextlib
import os
import resource
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from tests.support import models
from treadle import TreadleError
from treadle.config import EngineConfig
from treadle.text.loading import open_tokenizer

NF4 = ("--load-in-low-bit", "nf4")


@contextlib.contextmanager
def without_privileges():
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_read_only_folder_is_named_before_the_model_is_looked_for(treadle):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o555)
        with pytest.raises(TreadleError, match="exists and is not"):  # which imports what it needs
            treadle("quantize", "./absent", *NF4, "--output", folder.parent)
        with without_privileges(), pytest.raises(TreadleError, match=r"denied.*may write to"):
            treadle("quantize", "./absent", *NF4, "--output", folder / "new" / "out")
        assert not list(folder.iterdir())


def test_a_failure_midway_has_its_own_remedy_and_leaves_no_new_parent(treadle, original, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(TreadleError, match=r"File too large\). Raise `ulimit -f`"):
            treadle("quantize", original, *NF4, "--output", tmp_path / "a" / "b" / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("template", "wanted"),
    [(None, "<|im_start|>user\na<|im_end|>\n"), ("{{ messages[0].content }}!", "a!")],
)
def test_another_tokenizer_is_saved_and_works_as_it_does_when_served(
    treadle, original, tmp_path, template, wanted
):
    tokenizer, other, output = models.byte_tokenizer(), tmp_path / "other", tmp_path / "out"
    tokenizer.add_tokens(["treadle"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(other, save_jinja_files=False)
    treadle("quantize", original, *NF4, "--tokenizer", other, "--output", output)
    shutil.rmtree(other)
    saved = open_tokenizer(EngineConfig(model=str(output)), output)
    assert saved.encode("treadle") == [258]
    assert saved.render_chat([{"role": "user", "content": "a"}]).startswith(wanted)
