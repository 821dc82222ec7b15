"""Roots as packages: pulled from a registry on loopback, or imported, and then published."""

import base64
import json

import pytest

from osvhpc.composer.roots import sources
from osvhpc.composer.roots.mounted import Mounted
from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.remote import image_names
from osvhpc.packages.store import package_store
from tests import roots

LAYERS = [roots.tar({"a": b"1", "b": b"1"}), roots.tar({".wh.a": b"", "b": b"2"})]


def root(name):
    return sources.named(name, 1 << 30, print)


def test_a_pulled_image_is_a_root_by_its_package_and_by_its_address(cli):
    with roots.registry(roots.oci_files(LAYERS, ["A=1"])) as (host, asked):
        address = f"docker://{host}/team/solver:1.0"
        with pytest.raises(OsvhpcError, match="has not been pulled"):
            root(address)
        assert not asked
        assert cli("package", "pull", address).stdout.startswith("stored solver 1.0")
        first = len(asked)
        cli("package", "pull", address)
        assert len(asked) - first == first - 2 * len(LAYERS)
    for name in ("solver", "solver@1.0", address):
        files = Mounted(root(name))
        assert (files.listdir("/"), files.open("/b").read()) == (["b"], b"2")
        assert files.root.record.environment == {"A": "1"}


@pytest.mark.parametrize("blob", [0, 1, 2, 4, 5])
def test_any_blob_that_differs_from_its_digest_is_refused(cli, blob):
    files = roots.oci_files(LAYERS)
    wanted = json.loads(files["index.json"])["manifests"][0]["digest"]
    name = [name for name in files if name.startswith("blobs/")][blob]
    files[name] = files[name][:-1] + b" "
    with roots.registry(files) as (host, _), pytest.raises(OsvhpcError, match="that digest"):
        cli("package", "pull", f"docker://{host}/team/solver@{wanted}")
    assert not package_store.names()


def test_another_architecture_is_refused_before_any_layer_is_fetched(cli):
    with roots.registry(roots.oci_files(LAYERS, architecture="ppc64le")) as (host, asked):
        with pytest.raises(OsvhpcError, match="for linux/arm64, linux/ppc64le"):
            cli("package", "pull", f"docker://{host}/team/solver:1.0")
        with pytest.raises(OsvhpcError, match="does not exist"):
            cli("package", "pull", f"docker://{host}/team/solver:2.0")
    assert not [path for path in asked if "/blobs/" in path]


def test_a_login_comes_from_dockers_file(cli, home):
    with roots.registry(roots.oci_files(LAYERS), login=b"me:secret") as (host, _):
        with pytest.raises(OsvhpcError, match="wants a login"):
            cli("package", "pull", f"docker://{host}/team/solver:1.0")
        logins = {"auths": {host: {"auth": base64.b64encode(b"me:secret").decode()}}}
        roots.write(home, {".docker/config.json": json.dumps(logins).encode()})
        cli("package", "pull", f"docker://{host}/team/solver:1.0")
    assert package_store.names() == ["solver"]


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("debian", "docker.io/library/debian:latest"),
        ("team/solver:1.2", "docker.io/team/solver:1.2"),
        ("localhost/a", "localhost/a:latest"),
        ("images.example:5000/a/b-c:v1", "images.example:5000/a/b-c:v1"),
        (f"debian:13@sha256:{'0' * 64}", f"docker.io/library/debian@sha256:{'0' * 64}"),
        *((text, None) for text in ("", "Debian", "a/../b", "a?b", "me:secret@images.example/a")),
    ],
)
def test_names(text, whole):
    if whole:
        assert str(image_names.read(f"docker://{text}")) == f"docker://{whole}"
    else:
        with pytest.raises(OsvhpcError, match="not an image's name") as caught:
            image_names.read(f"docker://{text}")
        assert "secret" not in caught.value.message


def test_a_root_is_published_and_pulled_as_a_package(cli, tmp_path, monkeypatch):
    (tmp_path / "solver.tar").write_bytes(LAYERS[0])
    cli("package", "import", "--root", tmp_path / "solver.tar", "--version", "2")
    cli("package", "publish", "solver", "--to", tmp_path / "repository")
    monkeypatch.setenv("OSVHPC_HOME", str(tmp_path / "elsewhere"))
    with pytest.raises(OsvhpcError, match="no stored package"):
        root("solver")
    cli("package", "pull", "solver ==2", "--from", tmp_path / "repository")
    assert root("solver >=2").names("/") == ["a", "b"]


def test_an_ordinary_package_is_a_root_with_its_requirements(cli, tmp_path):
    for name, more in (("base", "library_path: [/opt]"), ("case", "require: [base]")):
        manifest = f"name: {name}\ntitle: t\nauthor: a\n{more}\n".encode()
        files = {"meta/package.yaml": manifest, f"opt/{name}": b""}
        cli("package", "import", roots.write(tmp_path / name, files))
    assert root("case").names("/opt") == ["base", "case"]
    assert root("case").record.environment["LD_LIBRARY_PATH"] == "/opt"
