"""A tiny SentencePiece-style tokenizer with byte fall-back, as Llama 2 and Mistral have."""

import json
import string

from transformers import LlamaTokenizer

TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[reply]"
WORDS = ["▁Hello", "▁world", "▁▁", "a<", "EN", "D>b"]
PIECES = [
    *("<unk>", "<s>", "</s>"),
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *("▁", "é", "中", "\ufffd", *string.ascii_letters, *string.digits, *string.punctuation),
    *(word[:size] for word in WORDS for size in range(2, len(word) + 1)),
]
ID = {piece: token for token, piece in enumerate(PIECES)}
BOS, EOS = ID["<s>"], ID["</s>"]


def ids(*pieces):
    return tuple(ID[piece] for piece in pieces)


def byte_ids(data):
    return tuple(ID[f"<0x{byte:02X}>"] for byte in data)


def sentencepiece(template=TEMPLATE):
    merges = [(word[:size], word[size]) for word in WORDS for size in range(1, len(word))]
    return LlamaTokenizer(vocab=dict(ID), merges=merges, add_bos_token=True, chat_template=template)


def write_model(folder, template=TEMPLATE, config=None, generation=None, weights=b"weights"):
    """A model's folder. Only a scripted runner can load its weights."""
    sentencepiece(template).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", **(config or {})}))
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    (folder / "model.safetensors").write_bytes(weights)
    return folder
