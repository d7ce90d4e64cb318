import json
import shutil
from types import SimpleNamespace

import gguf
import pytest
import torch

from tests.support.models import PROSE, byte_tokenizer, load_oracle, oracle_logprobs, save_model
from treadle import TreadleError
from treadle.text.passages import cut_passages, read_text


def test_figures_are_those_of_transformers_with_ggufs_rounding(treadle, prose, tmp_path, capsys):
    folder = save_model(tmp_path, "llama")
    flags = "--load-in-low-bit=sym_int4", "--backend=reference", "--dtype=float32"
    treadle("eval", folder, "--text", prose, "--json", *flags)
    report = json.loads(capsys.readouterr().out)

    oracle, tokens = load_oracle(folder).requires_grad_(False), byte_tokenizer().encode(PROSE)
    passages = tokens[:512], tokens[512:]
    exact = torch.cat([oracle_logprobs(oracle, passage)[:-1] for passage in passages])
    for name, weight in oracle.named_parameters():
        if weight.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q4_0" if ".layers." in name else "Q8_0"]
            weight.copy_(torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    got = torch.cat([oracle_logprobs(oracle, passage)[:-1] for passage in passages])
    following = torch.tensor(passages[0][1:] + passages[1][1:])
    functional = torch.nn.functional
    wanted = {
        "tokens": len(tokens) - 2,
        "perplexity": functional.nll_loss(got, following).exp(),
        "original_perplexity": functional.nll_loss(exact, following).exp(),
        "kl_divergence": functional.kl_div(got, exact, reduction="batchmean", log_target=True),
        "top_token_agreement": (got.argmax(dim=1) == exact.argmax(dim=1)).float().mean(),
    }
    for name, value in wanted.items():
        assert report[name] == pytest.approx(float(value), rel=1e-4), name


def test_a_saved_folder_is_compared_with_its_original(treadle, original, prose, tmp_path, capsys):
    def printed(*arguments):
        capsys.readouterr()
        treadle("eval", *arguments, "--text", prose, "--max-tokens=100")
        return capsys.readouterr().out

    first, saved = shutil.copytree(original, tmp_path / "first"), tmp_path / "saved"
    treadle("quantize", first, "--load-in-low-bit=sym_int4", "--output", saved)
    wanted = printed(first, "--load-in-low-bit=sym_int4")
    assert "Tokens:         99\n" in wanted
    assert printed(saved) == wanted

    moved = first.rename(tmp_path / "moved")
    with pytest.raises(TreadleError, match=r"was made from .*first.*--original"):
        printed(saved)
    assert printed(saved, "--original", moved) == wanted.replace(str(first), str(moved))
    with pytest.raises(TreadleError, match="is quantized"):
        printed(saved, "--original", saved)
    with pytest.raises(TreadleError, match="has other sizes"):
        printed(saved, "--original", save_model(tmp_path / "other", "qwen2", vocab_size=320))


def test_passages_begin_as_prompts_do_and_span_the_text():
    tokenizer = SimpleNamespace(encode=lambda text: [0, *map(ord, text)])
    layout = SimpleNamespace(vocab_size=128, context=3)

    def cut(most_tokens):
        passages = cut_passages("abcdefghijk", tokenizer, layout, most_tokens)
        return " ".join(bytes(passage).decode().replace("\0", "^") for passage in passages)

    assert cut(None) == cut(100) == "^ab ^cd ^ef ^gh ^ij ^k"
    assert cut(10) == "^ab ^ef ^ij"
    with pytest.raises(TreadleError, match="has token 233"):
        cut_passages("é", tokenizer, layout, None)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]
)
def test_text_from_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "text").write_bytes("é\r\nb😀".encode(encoding))
    assert read_text(tmp_path / "text") == "é\nb😀"


def test_a_text_that_cannot_be_read_is_refused_by_cause(tmp_path):
    with pytest.raises(TreadleError, match=r"text is missing\. Give a file"):
        read_text(tmp_path / "text")
    (tmp_path / "text").write_bytes("café noir".encode("cp1252"))
    with pytest.raises(TreadleError, match=r"0xe9 in position 3.*UTF-8"):
        read_text(tmp_path / "text")
