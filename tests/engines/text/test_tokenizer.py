"""Loading a tokenizer, and encoding with it."""

import json

import pytest

from gpupool.engines.text.tokenizer import Tokenizer, stop_tokens
from gpupool.errors import ModelError
from gpupool.protocol.tasks import Message
from tests.engines.tiny import BOS, EOS, ID, sentencepiece, write_model


@pytest.mark.parametrize("text", ["a", "<s>a"])
def test_a_document_opens_with_one_bos(text):
    tokens = Tokenizer(sentencepiece()).encode_document(text)
    assert (tokens[0], tokens.count(BOS), tokens[-1]) == (BOS, 1, ID["a"])


def test_a_huge_text_is_judged_by_its_start(monkeypatch):
    tokenizer, lengths = Tokenizer(sentencepiece()), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text: lengths.append(len(text)) or encode(text))
    assert tokenizer.far_exceeds(" Hello" * 5_000_000, 100)
    assert sum(lengths) < 5000


def test_a_long_text_of_few_tokens_is_not_too_long(smol):
    tokenizer, text = Tokenizer.load(smol), "-" * 3000
    assert len(tokenizer.encode(text)) < 200
    assert not tokenizer.far_exceeds(text, 200)


def test_stop_tokens_are_those_of_every_file(tmp_path):
    config = {"eos_token_id": 10, "text_config": {"eos_token_id": 11}}
    write_model(tmp_path, config=config, generation={"eos_token_id": [12, 13]})
    assert stop_tokens(tmp_path, Tokenizer.load(tmp_path)) == {EOS, 10, 11, 12, 13}


def test_a_damaged_generation_config_is_named(tmp_path):
    (write_model(tmp_path) / "generation_config.json").write_text("{")
    with pytest.raises(ModelError, match=r"generation_config\.json is not valid JSON"):
        stop_tokens(tmp_path, Tokenizer.load(tmp_path))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2", "gemma"])
@pytest.mark.parametrize("content", [None, "{", "{}"])
def test_a_missing_or_damaged_tokenizer_is_one_line(tmp_path, model_type, content):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(ModelError, match=r"^The tokenizer in [^\n]* are there and whole\.$"):
        Tokenizer.load(tmp_path)


def test_a_tokenizers_own_code_is_not_run_unless_allowed(tmp_path):
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(ran)!r}, 'w').close()")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="Set trust_remote_code"):
        Tokenizer.load(tmp_path)
    assert not ran.exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_a_config_with_a_byte_order_mark_is_named_with_its_fix(tmp_path, name, encoding):
    path = write_model(tmp_path) / name
    path.write_text(path.read_text("utf-8"), encoding)
    with pytest.raises(ModelError, match=rf"\b{name} starts with a byte order mark.*without a BOM"):
        Tokenizer.load(tmp_path)


def test_a_templates_byte_order_mark_stays_out_of_the_prompt(tmp_path):
    path = write_model(tmp_path) / "chat_template.jinja"
    path.write_text(path.read_text("utf-8"), "utf-8-sig")
    assert Tokenizer.load(tmp_path).template.render([Message("user", "a")]) == "<s>[user]a[reply]"


def test_a_generation_config_that_is_no_object_is_named(tmp_path):
    (tmp_path / "generation_config.json").write_text("[]")
    with pytest.raises(ModelError, match=r"generation_config\.json is not a JSON object"):
        stop_tokens(tmp_path, Tokenizer(sentencepiece()))
