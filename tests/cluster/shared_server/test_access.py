"""Who can reach the server and the Ray cluster behind it, and where the API key may appear."""

import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil
import pytest

from tests.clients import client_of


def test_every_route_but_health_needs_the_key(server):
    assert urllib.request.urlopen(f"{server.url}/health").status == 200
    for path in ("/status", "/metrics", "/v1/models", "/health/../status", "/nothing"):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(server.url + path)
    with pytest.raises(openai.AuthenticationError):
        client_of(server, api_key="open-sesam").completions.create(model=server.model, prompt="a")


def test_the_consoles_static_files_need_no_key_but_its_data_does(server):
    assert "default-src 'self'" in urllib.request.urlopen(server.url).headers["Content-Security-Policy"]
    for path in ("/console/roofline.json", "/console/../status", "/console/"):
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(server.url + path)


def ray_flag(server, flag):
    """Returns the value of a flag on the command line of one of the server's Ray processes."""
    words = [word for process in server.processes() for word in process.cmdline()]
    return next(word.removeprefix(f"{flag}=") for word in words if word.startswith(f"{flag}="))


def test_the_key_is_in_no_log_response_or_child_environment(server, client):
    client.completions.create(model=server.model, prompt="a")
    texts = [server.log(), server.get("/status"), server.get("/metrics")]
    ray_logs = Path(ray_flag(server, "--session_dir")) / "logs"
    texts += [path.read_text(errors="replace") for path in ray_logs.rglob("*") if path.is_file()]
    texts += [str(process.environ()) for process in server.processes()[1:]]
    assert not any(server.api_key in text for text in texts)


def test_ray_refuses_a_client_without_its_token(server):
    address = ray_flag(server, "--gcs-address")
    assert address.startswith("127.0.0.1:")
    program = f"from ray._raylet import GcsClient; GcsClient(address={address!r}).internal_kv_keys(b'', b'raydec', 5)"
    environment = os.environ | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "not-the-token"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert "AuthenticationError" in done.stderr


def test_only_ray_serves_own_replica_ports_listen_beyond_loopback(server):
    exposed = {
        process.cmdline()[0].split(":raydec:")[0]
        for process in server.processes()
        for socket in process.net_connections()
        if socket.status == psutil.CONN_LISTEN and socket.laddr.ip not in ("127.0.0.1", "::ffff:127.0.0.1", "::1")
    }
    assert exposed <= {"ray::ServeReplica"}
