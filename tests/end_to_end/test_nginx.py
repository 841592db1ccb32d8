"""A pool behind nginx ending TLS, with the configuration that the docs give."""

import json
import os
import re
import shlex
import shutil
import socket
import ssl
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest

from gpupool.config.datadir import DataDir
from gpupool.server.certificate import own_certificate
from tests.end_to_end.pool import MODEL, pool
from tests.host.liveness import wait_until

DOC = Path(__file__).parents[2] / "docs" / "pool.md"
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@contextmanager
def nginx(folder, port, upstream):
    (site,) = re.findall(r"```nginx\n(.*?)```", DOC.read_text(encoding="utf-8"), re.S)
    for written, ours in {
        "listen 443 ": f"listen 127.0.0.1:{port} ",
        "http://127.0.0.1:8000": upstream,
        "/etc/ssl/gpupool/fullchain.pem": "tls-cert.pem",
        "/etc/ssl/gpupool/key.pem": "tls-key.pem",
    }.items():
        assert site.count(written) == 1
        site = site.replace(written, ours)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    own_paths = "".join(f"{kind}_temp_path {kind};\n" for kind in kinds)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}\n"
        f"http {{\naccess_log off;\n{own_paths}{site}}}\n"
    )
    process = subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])
    try:
        wait_until(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
        assert process.poll() is None
        yield
    finally:
        process.kill()
        process.wait()


def test_joining_streaming_and_a_large_body(tmp_path):
    if NGINX is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("nginx is missing: apt-get install nginx")
    folder = tmp_path / "nginx"
    certificate = own_certificate(DataDir(folder), ["127.0.0.1"]).file
    with socket.socket() as held:  # bound but not listening, which lets nginx, and no stranger, have the port
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        port = held.getsockname()[1]
        url = f"https://127.0.0.1:{port}"
        with pool(tmp_path, "--public-url", url) as it, nginx(folder, port, it.server.root):
            words = shlex.split(it.command("invite").stdout)
            flags = words[words.index("worker") + 1 :]
            assert flags[:2] == ["--server", url]
            it.add_worker(flags=flags, env={"SSL_CERT_FILE": str(certificate)})
            with httpx2.Client(
                base_url=url,
                headers=it.server.admin.headers,
                verify=ssl.create_default_context(cafile=certificate),
                trust_env=False,
                timeout=60,
            ) as http:
                # The answer stalls after one token, so a proxy that buffers would show nothing.
                script = json.dumps({"tokens": 9, "fault": "stall", "at": 1})
                body = {"model": MODEL, "prompt": script, "stream": True}
                with http.sse("/v1/completions", method="POST", json=body) as events:
                    assert events.response.headers["server"].startswith("nginx")
                    assert json.loads(next(iter(events)).data)["choices"][0]["text"] == "0 "
                body = {"model": MODEL, "prompt": "x" * 2**21, "max_tokens": 1}
                assert http.post("/v1/completions", json=body).json()["usage"]["prompt_tokens"] == 2**21
