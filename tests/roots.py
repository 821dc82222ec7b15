"""Makes each kind of source for `root=`, and a registry on loopback that serves one."""

import base64
import contextlib
import gzip
import hashlib
import http.server
import io
import json
import os
import struct
import subprocess
import tarfile
import threading

import pytest

from osvhpc.bench import rooted
from tests.lab import parts

SOURCES = ("folder", "root.tar", "layout", "oci.tar", "docker.tar", "root.sqfs", "root.sif")


def tar(members):
    """A member is bytes, None for a folder, ("link", TARGET), ("hard", TARGET) or (MODE, bytes)."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, what in members.items() if isinstance(members, dict) else members:
            header = tarfile.TarInfo(name)
            kind, data = what if isinstance(what, tuple) else (0o644, what)
            if data is None:
                header.type, header.mode = tarfile.DIRTYPE, 0o755
            elif isinstance(kind, str):
                header.type = tarfile.SYMTYPE if kind == "link" else tarfile.LNKTYPE
                header.linkname, data = data, None
            else:
                header.mode, header.size = kind, len(data)
            archive.addfile(header, io.BytesIO(data) if data else None)
    return out.getvalue()


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _config(layers, env, architecture):
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    described = {"architecture": architecture, "os": "linux", "config": {"Env": env}}
    return json.dumps(described | {"rootfs": rootfs}).encode()


def oci_files(layers, env=None, architecture="amd64", pack=lambda data: gzip.compress(data, 1)):
    """The files of a layout. Its index leads to another, which also lists an image for Arm."""
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(data, **more):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        files["blobs/" + digest(data).replace(":", "/")] = data
        return {"digest": digest(data), "size": len(data), **more}

    config, packed = blob(_config(layers, env, architecture)), [blob(pack(each)) for each in layers]
    images = [
        blob({"layers": []}, platform={"os": "linux", "architecture": "arm64"}),
        blob({"config": config, "layers": packed}, platform={"architecture": architecture}),
    ]
    return files | {"index.json": json.dumps({"manifests": [blob({"manifests": images})]}).encode()}


def docker_files(layers, env=None, architecture="amd64"):
    files = {f"{number}/layer.tar": layer for number, layer in enumerate(layers)}
    listed = json.dumps([{"Config": "config.json", "Layers": [*files]}]).encode()
    return files | {"config.json": _config(layers, env, architecture), "manifest.json": listed}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def squashfs(folder, target):
    words = ["mksquashfs", folder, target, "-quiet", "-no-progress", "-Xcompression-level", "1"]
    subprocess.run(words, check=True)
    return target


def sif(image, architecture=b"02"):
    """Apptainer's wrapping of a squashfs image's bytes."""
    header = b"#!/usr/bin/env run-singularity\n\0SIF_MAGIC\0" + b"01\0" + architecture + b"\0"
    header = header.ljust(80, b"\0") + struct.pack("<3q", 0, 1, 4096)
    partition = struct.pack("<i?12x2q168x2i2s", 0x4004, True, 8192, len(image), 1, 2, architecture)
    return header.ljust(4096, b"\0") + partition.ljust(4096, b"\0") + image


def write_sources(root):
    """Puts the other SOURCES beside the folder ROOT."""
    folder = root.parent
    subprocess.run(["tar", "-cf", folder / "root.tar", "-C", root, "."], check=True)
    layers = [(folder / "root.tar").read_bytes()]
    write(folder / "layout", layout := oci_files(layers, pack=bytes))
    (folder / "oci.tar").write_bytes(tar(layout))
    (folder / "docker.tar").write_bytes(tar(docker_files(layers, ["OTHER=id"])))
    (folder / "root.sif").write_bytes(sif(squashfs(root, folder / "root.sqfs").read_bytes()))


def debian_13():
    found = os.environ.get("OSVHPC_TEST_ROOT") or parts.FOLDER / "debian13-1"
    if not os.path.isdir(found):
        pytest.skip(f"{found} is missing; `python -m tests.lab.debian13` builds it")
    return found


def of_mpi(prefix, folder):
    """A root for an MPI installation. A conda environment is one. Another, such as Intel's, goes
    into an image in FOLDER, at a path that the host lacks, with the host's glibc."""
    if (prefix / "conda-meta").is_dir():
        return prefix
    at, system = "/opt/only-in-the-root", {}
    for path in (prefix / "bin/mpiexec.hydra", *prefix.glob("lib/lib*.so")):
        system |= rooted.host_files({str(path): str(path)}, with_launcher=False)
    files = {path: real for path, real in system.items() if not path.startswith(str(prefix))}
    layer = rooted.write_tar(files, folder / "layer.tar")
    with tarfile.open(layer, "a") as archive:
        archive.add(prefix, at)
    env = [f"PATH={at}/bin:/usr/bin", f"LD_LIBRARY_PATH={at}/lib", f"I_MPI_ROOT={at}"]
    env += [f"FI_PROVIDER_PATH={at}/lib"]
    image = write(folder / "image", oci_files([layer.read_bytes()], env, pack=bytes))
    layer.unlink()
    return image


@contextlib.contextmanager
def registry(files, login=None):
    """Serves a layout's FILES as team/solver:1.0. As Docker Hub does, it wants a token, and sends
    blobs from another server, which must not see that token. Gives HOST:PORT and what is asked."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def answer(self, code, body=b"", **headers):
            self.send_response(code)
            for name, value in {"Content_Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            asked.append(self.path)
            given, name = self.headers["Authorization"], self.path.rpartition("/")[2]
            if self.path.startswith("/token?"):
                fits = not login or given == f"Basic {base64.b64encode(login).decode()}"
                return self.answer(200 if fits else 401, b'{"token": "t0ken"}')
            if self.server is front and given != "Bearer t0ken":
                realm = f"http://127.0.0.1:{front.server_port}/token"
                return self.answer(401, WWW_Authenticate=f'Bearer realm="{realm}",service="x"')
            if self.server is front and "/blobs/" in self.path:
                return self.answer(307, Location=f"http://127.0.0.1:{store.server_port}/{name}")
            if name == "1.0":
                name = json.loads(files["index.json"])["manifests"][0]["digest"]
            data = files.get("blobs/" + name.replace(":", "/"))
            if self.server is store and given:
                return self.answer(400)
            return self.answer(200, data) if data else self.answer(404)

    front, store = (http.server.HTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
    for server in (front, store):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"127.0.0.1:{front.server_port}", asked
    finally:
        for server in (front, store):
            server.shutdown()
            server.server_close()
