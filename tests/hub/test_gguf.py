"""Finding, fetching and sizing GGUF models."""

import io
from contextlib import suppress

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.errors import ModelError
from gpupool.hub.gguf import fetch_gguf, is_gguf, outline_file, outline_gguf
from gpupool.hub.storage import Storage
from tests.engines.servers.gguf_file import finish
from tests.hub.mock_hub import NAME, refusal

PARTS = ["Q8_0/tiny-Q8_0-00001-of-00002.gguf", "Q8_0/tiny-Q8_0-00002-of-00002.gguf"]
FILES = [
    "tiny-Q4_K_M.gguf",
    "tiny-IQ4_K_M.gguf",
    "tiny.f16.gguf",
    "tiny-BF16.gguf",
    "mmproj-F16.gguf",
    *PARTS,
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    writer = gguf.GGUFWriter(path := tmp_path_factory.mktemp("gguf") / "small.gguf", "llama")
    writer.add_tags(["one", "two"])
    writer.add_block_count(3)
    writer.add_context_length(512)
    writer.add_embedding_length(64)
    writer.add_head_count(4)
    writer.add_head_count_kv([1, 2, 1])
    writer.add_token_list(["a", "b"])
    finish(writer)
    return path


@pytest.fixture
def fetch(hub, tmp_path):
    hub.files = {name: name.encode() for name in FILES}
    return lambda name, **options: fetch_gguf(name, cache_dir=tmp_path / "cache", **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a/b:Q4_0", True),
        ("C:\\models\\a.GGUF", True),
        ("a/b", False),
        ("llama3:8b", False),
        ("C:\\a", False),
    ],
)
def test_the_name_tells_the_format(name, expected):
    assert is_gguf(name) is expected


@pytest.mark.parametrize(
    ("quant", "files"),
    [(":q4_k_m", FILES[:1]), ("", FILES[:1]), (":F16", ["tiny.f16.gguf"]), (":Q8_0", PARTS)],
)
def test_only_that_quantisation_is_downloaded_and_only_once(hub, fetch, quant, files):
    first = fetch(NAME + quant)
    assert (first.read_text(), sorted(hub.downloads)) == (files[0], files)
    hub.stop()
    assert fetch(NAME + quant) == first


def test_what_cannot_be_had_is_refused_before_any_download(hub, fetch, tmp_path):
    assert "has no Q2_K file: name one of BF16, IQ4_K_M, Q4_K_M, Q8_0, f16" in refusal(fetch, f"{NAME}:Q2_K")
    assert "too large" in refusal(fetch, max_weight_bytes=5)
    assert "storage.max_gb" in refusal(fetch, storage=Storage(tmp_path / "data", 5))
    assert hub.downloads == []


def test_a_model_in_another_format_is_refused(hub, fetch):
    hub.files = {"model.safetensors": b"w"}
    assert "has no GGUF file" in refusal(fetch)


def test_the_sizes_come_from_the_header(small):
    footprint = outline_file(fetch_gguf(str(small))).footprint()
    assert (footprint.layers, footprint.context, footprint.kv_values) == (3, 512, 2 * 2 * 16)
    assert footprint.head_bytes == small.stat().st_size


def test_a_file_that_is_missing_or_no_model_is_named(tmp_path):
    file = tmp_path / "page.gguf"
    assert f"Cannot read {file}" in refusal(fetch_gguf, str(file))
    file.write_text("<html>")
    assert f"{file} is not a GGUF model" in refusal(fetch_gguf, str(file))


@given(at=st.integers(0, 350), junk=st.binary(max_size=8), kept=st.integers(0, 400))
def test_a_damaged_header_is_read_or_refused(small, at, junk, kept):
    data = bytearray(small.read_bytes())
    data[at : at + len(junk)] = junk
    with suppress(ModelError):
        assert outline_gguf(io.BytesIO(data[:kept]), 1, "small").gguf
