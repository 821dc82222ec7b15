"""`kernel pull`, from a mirror on the loopback address."""

import http.server
import threading

import pytest
import responses

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.packages.kernels import osv_import, osv_kernels
from osvhpc.packages.remote import download
from tests.unit import releases
from tests.unit.releases import BOOTSTRAP, DISK_HEAD, ELF, kept


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        name = self.path.removeprefix("/v0.57.0/")
        body = mirror.files.get(name, 404)
        if isinstance(body, int):
            self.send_error(body)
            return
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if mirror.cuts.get(name):
            mirror.cuts[name] -= 1
            body = body[:-1]
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch):
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.cuts = releases.assets(), {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def pull(base, version="v0.57.0", progress=lambda *_: None):
    return osv_import.pull(version, base, progress)


def test_progress_is_reported_to_the_end_of_each_file(mirror, home):
    mirror.files[DISK_HEAD] += bytes(200_000)
    steps = []
    kernel = pull(mirror.url, progress=lambda *step: steps.append(step))
    last = {name: (done, total) for name, done, total in steps}
    assert last == {name: (len(data), len(data)) for name, data in mirror.files.items()}
    assert len(steps) > len(last)
    assert (kernel.elf.read_bytes(), kept(home)) == (releases.kernel(), ["v0.57.0"])


def test_the_verb(cli, mirror, monkeypatch):
    expected = "stored kernel v0.57.0\n"
    assert cli("kernel", "pull", "0.57.0", "--from", mirror.url + "/").stdout == expected
    monkeypatch.setenv("OSVHPC_RELEASES", mirror.url)
    assert cli("kernel", "pull").stdout == expected


def test_the_disk_head_is_optional(mirror):
    del mirror.files[DISK_HEAD]
    assert not (pull(mirror.url).folder / osv_kernels.DISK_HEAD).exists()


def test_a_cut_off_download_is_tried_again(mirror):
    mirror.cuts[ELF] = 1
    assert pull(mirror.url).elf.read_bytes() == releases.kernel()


@pytest.mark.parametrize("name", [ELF, BOOTSTRAP, DISK_HEAD])
@pytest.mark.parametrize("fault", ["cut off", "web page", "empty", "server error"])
def test_nothing_is_kept_of_a_bad_download(mirror, home, name, fault):
    if fault == "cut off":
        mirror.cuts[name] = 99
    else:
        mirror.files[name] = {"web page": releases.PAGE, "empty": b"", "server error": 503}[fault]
    with pytest.raises(OsvhpcError) as caught:
        pull(mirror.url)
    assert f"{mirror.url}/v0.57.0/{name}" in caught.value.message
    assert caught.value.hint
    assert kept(home) == []


@pytest.mark.parametrize(
    ("name", "body", "reason"),
    [
        (ELF, 404, "does not exist"),
        (BOOTSTRAP, 404, "does not exist"),
        (ELF, releases.packed(b"text"), "not a usable OSv kernel"),
        (BOOTSTRAP, releases.tar({"/other": b""}), "not OSv's bootstrap package"),
    ],
    ids=["no kernel", "no bootstrap", "not a kernel", "another package"],
)
def test_a_failed_pull_leaves_the_stored_kernel(mirror, home, name, body, reason):
    kernel = pull(mirror.url)
    mirror.files[name] = body
    with pytest.raises(OsvhpcError, match=reason):
        pull(mirror.url)
    assert (osv_kernels.stored(), kept(home)) == ([kernel], [kernel.name])


def test_nothing_is_kept_after_an_interrupt(mirror, home):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pull(mirror.url, progress=interrupt)
    assert kept(home) == []


@responses.activate
@pytest.mark.parametrize("base", [None, "https://mirror.invalid", "http://localhost.invalid"])
def test_offline_refuses_before_connecting(base):
    with pytest.raises(OsvhpcError, match="OSVHPC_OFFLINE"):
        pull(base)
    assert len(responses.calls) == 0


@responses.activate
def test_offline_refuses_a_redirect_off_the_machine():
    away = {"Location": "https://mirror.invalid/x"}
    responses.get(f"http://127.0.0.1/v0.57.0/{ELF}", status=302, headers=away)
    with pytest.raises(OsvhpcError, match="OSVHPC_OFFLINE"):
        pull("http://127.0.0.1")
    assert len(responses.calls) == 1


@responses.activate
@pytest.mark.parametrize(("base", "version"), [("/a/folder", "v1"), (None, "../x")])
def test_wrong_usage(base, version):
    with pytest.raises(UsageError):
        pull(base, version)
    assert len(responses.calls) == 0
