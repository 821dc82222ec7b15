"""Downloads an image from a container registry into an OCI layout, checking every digest."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import urlencode, urlsplit
from urllib.request import parse_http_list, parse_keqv_list

import msgspec

from osvhpc.core.errors import OsvhpcError
from osvhpc.packages.mpm import digests
from osvhpc.packages.remote import download
from osvhpc.packages.remote import oci_documents as documents
from osvhpc.packages.remote.image_names import DOCKER_HUB, ImageName
from osvhpc.packages.remote.oci_documents import Config, Descriptor, Manifest

_ACCEPTED = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_HUB_API, _HUB_LOGIN = "registry-1.docker.io", "https://index.docker.io/v1/"
_MOST_NESTING = 4
_T = TypeVar("_T")


class _Token(msgspec.Struct):
    token: str = ""
    access_token: str = ""


class _Login(msgspec.Struct):
    auth: str = ""


class _Logins(msgspec.Struct):
    auths: dict[str, _Login] = {}


def _login_files() -> Iterator[str]:
    """Where podman, skopeo, Apptainer and Docker keep what their `login` was told."""
    yield os.environ.get("REGISTRY_AUTH_FILE", "")
    if folder := os.environ.get("XDG_RUNTIME_DIR"):
        yield f"{folder}/containers/auth.json"
    yield os.path.expanduser("~/.apptainer/docker-config.json")
    yield f"{os.environ.get('DOCKER_CONFIG') or os.path.expanduser('~/.docker')}/config.json"


def _login(host: str) -> dict[str, str]:
    """The header with the user's name and password for HOST, if they have logged in."""
    names = (host, f"https://{host}", *([_HUB_LOGIN] if host == DOCKER_HUB else []))
    for path in _login_files():
        with contextlib.suppress(OSError, ValueError):
            known = msgspec.json.decode(Path(path).read_bytes(), type=_Logins).auths
            for secret in filter(None, (known[name].auth for name in names if name in known)):
                base64.b64decode(secret, validate=True)
                return {"Authorization": f"Basic {secret}"}
    return {}


def _is_private(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" or download.is_loopback(parts.hostname or "")


class _Repository:
    def __init__(self, name: ImageName) -> None:
        host = _HUB_API if name.host == DOCKER_HUB else name.host
        scheme = "http" if _is_private(f"http://{host}") else "https"
        self.name, self.url = name, f"{scheme}://{host}/v2/{name.repository}"
        self._headers = {"Accept": ", ".join(_ACCEPTED)}

    def _answer(self, challenge: str) -> dict[str, str]:
        scheme, _, rest = challenge.partition(" ")
        fields, login = parse_keqv_list(parse_http_list(rest)), _login(self.name.host)
        if scheme.lower() != "bearer" or not (realm := fields.get("realm")):
            return login
        query = {"service": fields.get("service") or ""}
        query["scope"] = f"repository:{self.name.repository}:pull"
        url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}"
        page = download.read(url, documents.LARGEST, login if _is_private(realm) else None)
        given = msgspec.json.decode(page.body, type=_Token)
        if not re.fullmatch(r"[!-~]+", token := given.token or given.access_token):
            raise ValueError("the registry gave no token")
        return {"Authorization": f"Bearer {token}"}

    def _asking(self, request: Callable[[], _T]) -> _T:
        """A token may run out between two layers, so every request can fetch a new one."""
        try:
            try:
                return request()
            except download.UnauthorizedError as error:
                self._headers |= self._answer(error.challenge)
                return request()
        except download.UnauthorizedError:
            raise OsvhpcError(
                f"{self.name.host} has no {self.name.repository}, or wants a login for it",
                "check the name, or log in with docker, podman, skopeo or `apptainer registry`",
            ) from None

    def read(self, kind: str, reference: str) -> bytes:
        url = f"{self.url}/{kind}/{reference}"
        data = self._asking(lambda: download.read(url, documents.LARGEST, self._headers)).body
        return documents.checked(data, reference) if ":" in reference else data

    def fetch(self, blob: Descriptor, target: Path, progress: download.Progress) -> None:
        def report(name: str, done: int, _: int | None) -> None:
            if done > blob.size:
                raise ValueError(f"{blob.digest[:19]} is larger than its manifest says")
            progress(name[:12], done, blob.size)

        url, most = f"{self.url}/blobs/{blob.digest}", blob.size + documents.LARGEST
        self._asking(lambda: download.fetch(url, target, most, report, self._headers))
        algorithm, _, number = blob.digest.partition(":")
        if digests.digest(target, algorithm) != number:
            raise ValueError(f"{blob.digest[:19]} does not have that digest")


class Remote(NamedTuple):
    """An image whose layers have not been downloaded."""

    repository: _Repository
    manifest: bytes
    config: bytes
    layers: list[Descriptor]

    @property
    def id(self) -> str:
        return documents.sha256(self.config).partition(":")[2]

    def write_layout(self, folder: Path, progress: download.Progress) -> None:
        described = msgspec.json.decode(self.manifest, type=Manifest).config
        assert described
        top = Descriptor(documents.sha256(self.manifest), len(self.manifest))
        for blob, data in ((top, self.manifest), (described, self.config)):
            (folder / blob.path).parent.mkdir(parents=True, exist_ok=True)
            (folder / blob.path).write_bytes(data)
        (folder / "index.json").write_bytes(msgspec.json.encode({"manifests": [top]}))
        (folder / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))
        for layer in {each.digest: each for each in self.layers}.values():
            self.repository.fetch(layer, folder / layer.path, progress)


def look_up(name: ImageName) -> Remote:
    """Here and in `write_layout`, what is wrong with the registry's answers is a ValueError."""
    repository, reference = _Repository(name), name.digest or name.tag
    for _ in range(_MOST_NESTING):
        text = repository.read("manifests", reference)
        manifest = msgspec.json.decode(text, type=Manifest)
        if manifest.config:
            config = repository.read("blobs", manifest.config.digest)
            msgspec.json.decode(config, type=Config).require_native()
            return Remote(repository, text, config, manifest.layers)
        reference = manifest.native().digest
    raise ValueError("its indexes lead to no image")
