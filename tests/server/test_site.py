"""The server's certificate, and the URLs that it gives out."""

import pytest

from gpupool.config import ConfigError
from gpupool.config.datadir import DataDir
from gpupool.server.certificate import load_certificate, own_certificate
from gpupool.server.site import open_site


def test_the_certificate_is_issued_again_only_when_needed_and_keeps_its_pin(tmp_path):
    data = DataDir(tmp_path)
    first = own_certificate(data, ["127.0.0.1", "pool.example"])
    text = first.file.read_text()
    assert own_certificate(data, ["pool.example"]).file.read_text() == text
    assert own_certificate(data, ["moved.example"]).pin == first.pin
    assert first.file.read_text() != text
    first.file.write_text("damaged")
    assert own_certificate(data, ["pool.example"]).pin == first.pin


def test_a_damaged_key_is_not_replaced_since_every_worker_pins_it(tmp_path):
    (tmp_path / "tls-key.pem").write_text("damaged")
    with pytest.raises(ConfigError, match="Restore it"):
        own_certificate(DataDir(tmp_path), ["localhost"])
    assert (tmp_path / "tls-key.pem").read_text() == "damaged"


@pytest.mark.parametrize(
    ("file", "key", "cause"),
    [
        ("a/tls-cert.pem", "b/tls-key.pem", "not the private key"),
        ("a/tls-key.pem", "a/tls-cert.pem", "holds no certificate"),
        ("a/tls-cert.pem", "absent", "Cannot read .*absent"),
    ],
)
def test_wrong_files_are_named(tmp_path, file, key, cause):
    for folder in "ab":
        own_certificate(DataDir(tmp_path / folder), ["localhost"])
    with pytest.raises(ConfigError, match=cause):
        load_certificate(tmp_path / file, tmp_path / key)


def test_the_public_url_is_tidied_or_refused(tmp_path):
    with open_site(DataDir(tmp_path), public_url="池.example:8443/v1/", tls="auto") as site:
        assert site.public_url == "https://" + "池.example:8443".encode("idna").decode()
        assert site.public_pin == site.pin is not None
    with pytest.raises(ConfigError, match="--public-url"), open_site(DataDir(tmp_path), public_url="ftp://x"):
        pass
