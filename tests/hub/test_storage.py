"""The record of gpupool's own downloads."""

from gpupool.hub.storage import Storage, purge, used_bytes


def test_a_record_cut_short_hides_no_later_download(tmp_path):
    data, weights = tmp_path / "data", tmp_path / "weights"
    Storage(data).claim("first", {tmp_path / "never-begun": 1})
    ledger = data / "downloads.jsonl"
    ledger.write_bytes(ledger.read_bytes()[:-5])
    Storage(data).claim("second", {weights: 3})
    weights.write_bytes(b"abc")
    assert (used_bytes(data), purge(data), weights.exists()) == (3, 3, False)
