import hashlib
import json
from urllib.parse import parse_qsl, urlsplit

import pytest
import requests
import responses

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.packages.mpm.manifest import silent
from osvhpc.packages.remote import package_pull
from osvhpc.packages.remote.remote_package import DigestError
from osvhpc.packages.store import package_store
from tests.unit.packages.making import labels, manifest_text, member, mpm, resolve

HOST = "http://127.0.0.1:1"  # only ever mocked
API = f"{HOST}/repos/owner/project/releases"


@pytest.fixture
def web():
    with responses.RequestsMock(assert_all_requests_are_fired=False) as mock:
        yield mock


@pytest.fixture
def published(cli, folder, tmp_path):
    folders = [folder("lib", version) for version in ("1.9", "1.10", "2")]
    app = folder("app", "1", ["lib <2", "osv.bootstrap", "osv.httpserver-api"])
    cli("package", "publish", *folders, app, "--to", tmp_path / "site")
    return tmp_path / "site"


def stored_labels():
    return [
        each.manifest.label
        for name in package_store.names()
        for each in package_store.current(name)
    ]


@pytest.mark.parametrize("way", ["folder", "file", "web", "setting"])
def test_what_is_published_can_be_found_and_pulled(cli, published, serve, monkeypatch, way):
    address = {"file": published.as_uri(), "web": serve(published)}.get(way, published)
    monkeypatch.setenv("OSVHPC_REPOSITORIES", str(published) if way == "setting" else "/absent")
    option = [] if way == "setting" else ["--from", address]
    rows = json.loads(cli("package", "search", "LI", "--json", *option).stdout)
    assert [row["version"] for row in rows] == ["2", "1.10", "1.9"]
    cli("package", "pull", "app", *option)
    assert stored_labels() == ["app 1", "lib 1.10"]


def test_the_newest_version_is_also_in_capstans_layout(cli, published):
    (published / "index.json").unlink()
    assert "gives no digest" in cli("package", "pull", "lib", "--from", published).output
    assert stored_labels() == ["lib 2"]


def test_a_published_version_is_not_replaced_unasked(cli, published, folder):
    changed = folder("lib", "2", files={"new": ""})
    with pytest.raises(OsvhpcError, match="already has lib 2"):
        cli("package", "publish", changed, "--to", published)
    cli("package", "publish", changed, "--to", published, "--replace")
    cli("package", "pull", "lib", "--from", published)
    assert (package_store.current("lib")[0].root / "new").exists()


def test_a_changed_archive_is_refused(cli, published, serve):
    for path in published.glob("archives/lib/*"):
        path.write_bytes(mpm(name="lib", version="2"))
    with pytest.raises(DigestError, match="has the sha256"):
        cli("package", "pull", "lib", "--from", serve(published))
    assert [path.name for path in package_store.root().iterdir()] == [".lock"]


def test_a_lock_file_is_pulled_by_digest(cli, stored, folder, tmp_path):
    pinned = stored("lib", "1")
    top = folder("top", require=["lib"])
    cli("package", "lock", top)
    stored("lib", "2")
    cli("package", "publish", top, "--with-requirements", "--to", tmp_path / "site")
    cli("package", "publish", "lib", "--to", tmp_path / "site")
    cli("package", "publish", folder("lib", "1", files={"a": ""}), "--to", tmp_path / "other")
    cli("package", "remove", "lib")
    with pytest.raises(OsvhpcError, match="does not have lib 1 with sha256"):
        cli("package", "pull", top, "--from", tmp_path / "other")
    cli("package", "pull", top, "--from", tmp_path / "other", "--from", tmp_path / "site")
    assert resolve(top).packages[0].sha256 == pinned.sha256


def test_a_runtimes_package_is_pulled_too(cli, folder, tmp_path):
    app = folder("app", run="runtime: node\nconfig_set: {a: {main: /a.js}}")
    cli("package", "publish", app, folder("node-4.4.5"), "--to", tmp_path / "site")
    cli("package", "pull", "app", "--from", tmp_path / "site")
    assert labels(["app"]) == ["node-4.4.5", "app"]


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ('{"format": 2}', "a newer osvhpc"),
        ('{"format": 1, "packages": [{}]}', "is damaged"),
        (None, "is not a repository"),
    ],
)
def test_what_is_no_repository_is_refused(cli, tmp_path, serve, index, words):
    if index:
        (tmp_path / "index.json").write_text(index)
    with pytest.raises(OsvhpcError, match=words):
        cli("package", "search", "--from", serve(tmp_path))


@pytest.mark.parametrize("address", [None, "s3://bucket", "https://github.com/owner/project"])
def test_offline_nothing_is_asked(cli, web, address):
    with pytest.raises(OsvhpcError, match="OSVHPC_OFFLINE is set"):
        cli("package", "pull", "a", *(["--from", address] if address else []))
    assert not web.calls


@pytest.mark.parametrize("address", ["~absent/a", "ftp://127.0.0.1", "github:a", "http://[::1"])
def test_a_wrong_address_is_a_usage_error(cli, address):
    with pytest.raises(UsageError, match="is not a"):
        cli("package", "search", "--from", address)


def release(web, tag, version, file="a.mpm", body=None, **asset):
    data = mpm(member("tag", tag.encode()), name="a", version=version)
    web.get(f"{HOST}/{tag}/a.yaml", manifest_text("a", version))
    web.get(f"{HOST}/{tag}/{file}", body or data)
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    assets = [{"name": "a.yaml"}, {"name": file, "size": len(data), "digest": digest} | asset]
    urls = [each | {"browser_download_url": f"{HOST}/{tag}/{each['name']}"} for each in assets]
    return {"tag_name": tag, "assets": urls}


def test_github_releases_are_paged(web):
    first = [release(web, "v3", "3", "a.mpm.aarch64"), release(web, "v2", "2", "a.mpm.x86_64")]
    web.get(f"{API}?per_page=100", json=first, headers={"Link": f'<{API}?page=2>; rel="next"'})
    web.get(f"{API}?page=2", json=[release(web, "v1", "1", digest=None)])
    reports = []
    for want, tag in (("a", "v2"), ("a<2", "v1")):
        (got,) = package_pull.pull(
            [want], package_pull.Remote([API], silent), lambda *a: reports.append(a)
        )
        assert (got.release, (got.root / "tag").read_text()) == (tag, tag)
        assert reports[-1][:2] == (got.manifest.label, got.size)


@pytest.mark.parametrize(
    ("asset", "words"),
    [
        ({"body": b"other"}, "has the sha256"),
        ({"body": b"other", "digest": None}, "has the size"),
        ({"body": b"<html>", "digest": None, "size": None}, "it is a web page"),
        ({"body": mpm(name="b"), "digest": None, "size": None}, "it holds b, not a"),
    ],
)
def test_a_wrong_download_is_not_stored(cli, web, asset, words):
    web.get(API, json=[release(web, "v1", "1", **asset)])
    with pytest.raises(OsvhpcError, match=words):
        cli("package", "pull", "a", "--from", API)
    assert package_store.names() == []


def test_downloads_are_tried_again(cli, web):
    web.get(f"{HOST}/v1/a.mpm", status=503)
    web.get(f"{HOST}/v1/a.mpm", requests.ConnectionError())
    web.get(API, status=429)
    web.get(API, json=[release(web, "v1", "1")])
    cli("package", "pull", "a", "--from", API)
    assert stored_labels() == ["a 1"]


def test_a_refusal_is_final_and_shows_no_password(cli, web):
    address = API.replace("//", "//user:secret@")
    web.get(address, status=403)
    with pytest.raises(OsvhpcError, match=f"^cannot download {API}.*HTTP 403"):
        cli("package", "search", "--from", address)
    assert len(web.calls) == 1


def test_endless_paging_is_noticed(cli, web):
    web.get(API, json=[], headers={"Link": f'<{API}?page=2>; rel="next"'})
    with pytest.raises(OsvhpcError, match="never ends"):
        cli("package", "search", "--from", API)


def bucket(web, files, *, tokens):
    """Lists one key to a page."""
    keys = sorted(files)

    def page(request):
        query = dict(parse_qsl(urlsplit(request.url).query))
        last = query.get("continuation-token" if tokens else "marker")
        key = keys[keys.index(last) + 1 if last else 0]
        body = (
            '<ListBucketResult xmlns="urn:s3">'
            f"<IsTruncated>{str(key != keys[-1]).lower()}</IsTruncated>"
            f"<NextContinuationToken>{key if tokens else ''}</NextContinuationToken>"
            f"<Contents><Key>{key}</Key><Size>{len(files[key])}</Size>"
            f'<ETag>"{hashlib.md5(files[key]).hexdigest()}"</ETag></Contents></ListBucketResult>'
        )
        return 200, {}, body

    web.get(f"{HOST}/index.json", status=404)
    web.add_callback("GET", f"{HOST}/", page)
    for key, data in files.items():
        web.get(f"{HOST}/{key.replace('+', '%2B')}", data)


@pytest.mark.parametrize("tokens", [True, False])
def test_s3_listings_are_paged_and_their_digests_checked(cli, web, tokens):
    files = {}
    for name, require in (("a", ["c++"]), ("c++", []), ("z", [])):
        files[f"packages/{name}.yaml"] = manifest_text(name, "1", require).encode()
        files[f"packages/{name}.mpm"] = mpm(name=name, require=require)
    bucket(web, files, tokens=tokens)
    cli("package", "pull", "a", "--from", HOST)
    web.replace("GET", f"{HOST}/packages/z.mpm", mpm(name="z", version="2"))
    with pytest.raises(DigestError, match="has the md5"):
        cli("package", "pull", "z", "--from", HOST)
    assert stored_labels() == ["a 1", "c++ 1"]
