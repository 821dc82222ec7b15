import functools
import http.server
import threading

import pytest

from osvhpc.packages.remote import download
from tests.unit.packages import making


@pytest.fixture(autouse=True)
def _apart(monkeypatch):
    monkeypatch.delenv("CAPSTAN_ROOT", raising=False)
    monkeypatch.setattr(download, "PAUSES", (0, 0))


@pytest.fixture
def folder(tmp_path):
    """Makes a package's folder."""
    return functools.partial(making.folder, tmp_path)


@pytest.fixture
def stored(folder):
    """Makes a package and stores it."""
    return lambda *args, **kwargs: making.put(folder(*args, **kwargs))


@pytest.fixture
def serve():
    """Serves a folder on loopback, and gives its address."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    servers = []

    def start(root):
        handler = functools.partial(Handler, directory=str(root))
        servers.append(server := http.server.HTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
