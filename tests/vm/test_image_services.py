"""cloud-init and REST in OSv images."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from plm_osvrest import apps
from plm_osvrest.client import RestClient
from tests.vm import composing
from tests.vm.composing import boot, compose, osvhpc
from tests.vm.harness import PATIENCE

OSV_SERVER = os.environ.get("OSVHPC_TEST_HTTPSERVER")
"""A folder with the files of OSv's httpserver-api module, as they lie in a guest."""
USER_DATA = """\
#cloud-config
timezone: UTC
env:
  WHO: 'a "b"'
  NOTE: größe
write_files:
  - path: /etc/app/settings
    content: |
      one: 1
        # two
  - {path: /kept, encoding: b64, content: bW9yZQo=, append: true}
runcmd:
  - [/tool.so, note, /etc/app/settings]
phone_home:
  url: http://10.0.2.2:PORT/ready/$INSTANCE_ID/
"""


@pytest.fixture(scope="module")
def tool(tmp_path_factory):
    return composing.native("tool", tmp_path_factory.mktemp("native") / "tool.so")


@pytest.fixture(scope="module")
def image(osv, tool, tmp_path_factory):
    place = tmp_path_factory.mktemp("cloud-init")
    app = composing.folder(place / "app", "osv.cloud-init", files={"tool.so": tool, "kept": "old "})
    line = "--env=WHO=nobody /tool.so host . say <$WHO> cat /kept cat /etc/app/settings"
    return compose(osv, app, place / "app.img", "--run", line)


@pytest.fixture
def home():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    calls = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port, calls
        server.shutdown()


def test_a_nocloud_disk_sets_the_guest_up(image, home, tmp_path):
    port, calls = home
    text = USER_DATA.replace("PORT", str(port)).replace("\n", "\r\n")
    disk = composing.seed(tmp_path / "seed.iso", text, "instance-id: i 1\nlocal-hostname: node7\n")
    assert boot(image, *disk, "-nic", "user,model=virtio-net-pci").decode().splitlines() == [
        "osvhpc: user-data:2: OSv has no use for timezone, so it is ignored",
        *("node7.", '<a "b">', "old more", "one: 1", "  # two", "größe"),
    ]
    assert calls == [("/ready/i%201/", b"instance_id=i%201&hostname=node7&fqdn=node7")]


def test_with_no_disk_no_address_is_asked(image, tmp_path):
    dump = tmp_path / "packets"
    network = ("-netdev", "user,id=n,restrict=on", "-device", "virtio-net-pci,netdev=n")
    shown = boot(image, *network, "-object", f"filter-dump,id=d,netdev=n,file={dump}")
    assert b"<nobody>" in shown
    packets, protocols = dump.read_bytes()[24:], set()
    while packets:
        size = int.from_bytes(packets[8:12], "little")
        frame, packets = packets[16 : 16 + size], packets[16 + size :]
        protocols |= {(frame[23], frame[36:38])} if frame[12:14] == b"\x08\x00" else set()
    assert protocols == {(17, b"\0\x43"), (17, b"\0\x44")}, "all but DHCP is a request"


def test_metadata_under_osvhpc(osv, image, tmp_path):
    metadata = tmp_path / "user-data"
    metadata.write_text("hostname: given\nfiles: {/kept: new}\nrun:\n- POST: /env/WHO\n  val: x\n")
    done = osvhpc(osv, "run", "--vm", f"metadata={metadata}", image)
    assert (done.returncode, done.stdout) == (0, b"given.\n<x>\nnew"), done.stderr
    metadata.write_text("runcmd:\n  - /tool.so return 4\n")
    done = osvhpc(osv, "run", "--vm", f"metadata={metadata}", image)
    assert (done.returncode, done.stdout) == (125, b"")
    assert b"user-data:2: /tool.so ended with status 4" in done.stderr
    metadata.write_text("env: {}\nwrite_file: []\n")
    done = osvhpc(osv, "run", "--vm", f"metadata={metadata}", image)
    assert done.returncode == 2
    assert (
        b"user-data:2: unknown key 'write_file'\nosvhpc: did you mean write_files?" in done.stderr
    )


async def drive(address):
    async with RestClient(address) as client:
        assert "v0." in await apps.await_server(client, PATIENCE)
        program = await apps.start(client, ["/tool.so", "note", '/tmp/a "b";c'], {"NOTE": "é &"})
        await apps.wait(client, program)
        return await client.read_file('/tmp/a "b";c')


@pytest.mark.parametrize("server", ["ours", "OSv's"])
def test_the_rest_client_drives_either_server(osv, tool, tmp_path, server):
    app = composing.folder(
        tmp_path / "app", *["rest"] * (server == "ours"), files={"tool.so": tool}
    )
    options = ()
    if server != "ours":
        if not OSV_SERVER:
            pytest.skip("OSVHPC_TEST_HTTPSERVER does not name a built httpserver-api module")
        shutil.copytree(Path(OSV_SERVER), app, dirs_exist_ok=True)
        options = ("--run", "/libhttpserver-api.so", "--allow-missing")
    image = compose(osv, app, tmp_path / "rest.img", *options)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    network = f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:8000"
    command = composing.qemu(image, "-nic", network)
    with (
        subprocess.Popen(command, stdin=subprocess.DEVNULL) as qemu,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(qemu.kill)
        assert asyncio.run(drive(f"http://127.0.0.1:{port}")) == "é &".encode()
