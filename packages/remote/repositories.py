"""Lists what a repository offers: GitHub releases, an S3 bucket, or a folder here or on the web."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlencode, urlsplit
from xml.etree import ElementTree

from osvhpc.core import records
from osvhpc.core.config import settings
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.packages.mpm import digests, versions
from osvhpc.packages.remote import download, remote_package, repository_index
from osvhpc.packages.remote.remote_package import Location, Offer
from osvhpc.packages.remote.repository_index import INDEX

DEFAULT = "github:cloudius-systems/osv"
LARGEST_LISTING = 32 << 20
MOST_PAGES = 1000
_GITHUB = re.compile(
    r"(?:github:|https://github\.com/)([\w.-]+/[\w.-]+?)(?:\.git|/releases)?"
    r"(?:(?:@|/releases/tag/)([\w.+-]+))?/?"
)
_GITHUB_API = re.compile(r"https?://.*/repos/[^/]+/[^/]+/releases(/tags/[^/]+|/latest)?")
_FORMS = "give a folder, a web address, github:OWNER/REPOSITORY[@TAG] or s3://BUCKET"


def chosen(given: Sequence[str]) -> Sequence[str]:
    return given or settings.load().repositories or (DEFAULT,)


def _pairs(files: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Each package that has both its files in Capstan's layout, with its archive's file name."""
    for file in files:
        name = file.removesuffix(".yaml")
        if name != file and versions.is_name(name):
            found = [each for each in (f"{name}.mpm.x86_64", f"{name}.mpm") if each in files]
            yield from ((name, each) for each in found[:1])


def _endless(repository: str) -> OsvhpcError:
    return OsvhpcError(f"the listing of {repository} never ends", "check the address")


@dataclass(frozen=True)
class _Asset:
    name: str
    browser_download_url: str
    size: int | None = None
    digest: str | None = None


@dataclass(frozen=True)
class _Release:
    """The fields that we use of a release in GitHub's API."""

    tag_name: str
    assets: list[_Asset]
    draft: bool = False


def _release(release: _Release, repository: str) -> Iterator[Offer]:
    assets = {asset.name: asset for asset in release.assets}
    for name, file in _pairs(assets):
        kind, _, digest = (assets[file].digest or "").partition(":")
        yield Offer(
            name,
            repository,
            assets[file].browser_download_url,
            assets[f"{name}.yaml"].browser_download_url,
            size=assets[file].size or None,
            sha256=digests.checked_sha256(digest) if kind == "sha256" else None,
            release=release.tag_name,
        )


def _github(api: str, repository: str) -> list[Offer]:
    found: list[Offer] = []
    seen: set[str] = set()
    url: str | None = f"{api}?per_page=100" if api.endswith("/releases") else api
    while url:
        if url in seen or len(seen) >= MOST_PAGES:
            raise _endless(repository)
        seen.add(url)
        body, url = download.read(url, LARGEST_LISTING)
        with records.reading(f"the list of releases at {repository}", "check the address"):
            page = json.loads(body)
            listed = page if isinstance(page, list) else [page]
            for release in records.convert(listed, list[_Release]):
                found += () if release.draft else _release(release, repository)
    return found


def _s3_page(url: str, repository: str) -> ElementTree.Element:
    wrong = OsvhpcError(
        f"{repository} is not a repository: it has no {INDEX} and no S3 listing",
        "check the address; `osvhpc package publish` makes a repository",
    )
    try:
        text = download.read(url, LARGEST_LISTING).body.decode("utf-8-sig")
        if "<!DOCTYPE" in text:  # only there can entities, which may expand without bound, be made
            raise wrong
        page = ElementTree.fromstring(text)
    except (download.AbsentError, ValueError, ElementTree.ParseError):
        raise wrong from None
    if page.tag.rpartition("}")[2] != "ListBucketResult":
        raise wrong
    return page


def _s3_keys(bucket: str, prefix: str, repository: str) -> dict[str, ElementTree.Element]:
    """Asks for version 2 of the listing. A server that has only version 1 pages by markers."""
    keys: dict[str, ElementTree.Element] = {}
    asked: list[dict[str, str]] = [{}]
    while len(asked) <= MOST_PAGES and asked[-1] not in asked[:-1]:
        query = urlencode({"list-type": "2", "prefix": prefix, **asked[-1]})
        page = _s3_page(f"{bucket}/?{query}", repository)
        keys |= {each.findtext("{*}Key", ""): each for each in page.findall("{*}Contents")}
        if page.findtext("{*}IsTruncated") != "true":
            return keys
        if token := page.findtext("{*}NextContinuationToken"):
            asked.append({"continuation-token": token})
        else:
            asked.append({"marker": page.findtext("{*}NextMarker") or max(keys, default="")})
    raise _endless(repository)


def _s3(bucket: str, folder: str, repository: str) -> list[Offer]:
    prefix = f"{folder}/packages/".lstrip("/")
    keys = _s3_keys(bucket, prefix, repository)
    files = {key.removeprefix(prefix): each for key, each in keys.items() if key.startswith(prefix)}
    found = []
    for name, file in _pairs(files):
        size = files[file].findtext("{*}Size", "")
        # The tag is the MD5 digest, unless the file was uploaded in parts.
        tag = re.fullmatch(r'"?([0-9a-f]{32})"?', files[file].findtext("{*}ETag", ""))
        archive, manifest = (f"{bucket}/{quote(prefix + each)}" for each in (file, f"{name}.yaml"))
        known_size = int(size) if re.fullmatch("[0-9]{1,18}", size) else None
        md5 = tag[1] if tag else None
        found.append(Offer(name, repository, archive, manifest, known_size, md5=md5))
    return found


def _indexed(base: Location, data: bytes, repository: str) -> list[Offer]:
    return [
        Offer(
            row.manifest.name,
            repository,
            base / row.path if isinstance(base, Path) else f"{base}/{quote(row.path)}",
            row.manifest,
            row.size,
            row.sha256,
        )
        for row in repository_index.parse(data, f"{repository}/{INDEX}")
    ]


def _web(bucket: str, folder: str, repository: str) -> list[Offer]:
    base = f"{bucket}/{quote(folder)}".rstrip("/")
    try:
        data = download.read(f"{base}/{INDEX}", LARGEST_LISTING).body
    except download.AbsentError:
        return _s3(bucket, folder, repository)
    if data.lstrip().startswith(b"<"):  # some servers answer every address with a page
        return _s3(bucket, folder, repository)
    return _indexed(base, data, repository)


def _folder(folder: Path) -> list[Offer]:
    if not folder.is_dir():
        raise UsageError(f"the repository {folder} is not a folder", _FORMS)
    if (folder / INDEX).is_file():
        return _indexed(folder, remote_package.read(folder / INDEX, LARGEST_LISTING), str(folder))
    inner = folder / "packages" if (folder / "packages").is_dir() else folder
    files = {path.name: path for path in sorted(inner.iterdir()) if path.is_file()}
    return [
        Offer(name, str(folder), files[file], files[f"{name}.yaml"]) for name, file in _pairs(files)
    ]


def listing(address: str) -> list[Offer]:
    """In the repository's own order, which for releases is newest first."""
    repository = download.shown(address).rstrip("/")
    if match := _GITHUB.fullmatch(address):
        tag = f"/tags/{match[2]}" if match[2] else ""
        return _github(f"https://api.github.com/repos/{match[1]}/releases{tag}", repository)
    if _GITHUB_API.fullmatch(address.rstrip("/")):
        return _github(address.rstrip("/"), repository)
    if match := re.fullmatch(r"s3://([a-z0-9.-]+)(?:/(.*))?", address):
        return _web(f"https://{match[1]}.s3.amazonaws.com", (match[2] or "").strip("/"), repository)
    if address.startswith(("http://", "https://")):
        return _web(address.rstrip("/"), "", repository)
    if address.startswith(("file:///", "file://localhost/")):
        return _folder(Path(unquote(urlsplit(address).path)))
    if "://" in address or address.startswith("github:"):
        raise UsageError(f"{repository!r} is not a repository's address", _FORMS)
    return _folder(Path(os.path.realpath(os.path.expanduser(address))))
