import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from spikeproof.data.named import downloads, locate


class Mirror(HTTPServer):
    """Answers each file name with `replies[name]`: (status, body, declared length), or a list of them in turn."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Reply)
        self.replies, self.asked = {}, []


class Reply(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path.rpartition("/")[2]
        self.server.asked.append(name)
        reply = self.server.replies.get(name, (404, b"", 0))
        status, body, length = reply.pop(0) if isinstance(reply, list) else reply
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def server():
    with Mirror() as mirror:
        threading.Thread(target=mirror.serve_forever, args=(0.05,), daemon=True).start()
        yield mirror
        mirror.shutdown()


@pytest.fixture(autouse=True)
def mirror(server, tmp_path_factory, monkeypatch):
    """Every test gets an empty cache, sees no data set of this machine, and downloads only from loopback."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("SPIKEPROOF_CACHE", str(home / "cache"))
    monkeypatch.setenv("SPIKEPROOF_MIRROR", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.delenv("SPIKEPROOF_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("SPIKEPROOF_DATA", raising=False)
    monkeypatch.setattr(locate, "DEBIAN_DATASETS", home / "debian")
    monkeypatch.chdir(home)
    monkeypatch.setattr(downloads, "RETRIES", 0)
    server.replies, server.asked = {}, []
    return server
