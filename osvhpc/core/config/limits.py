"""The site's limits: read from its file, and held against what a user asks for."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

from osvhpc.core import places
from osvhpc.core.config import values
from osvhpc.core.config.options import (
    SECTIONS,
    USUAL_SHMEM,
    Limit,
    Settings,
    SiteOptions,
    VmOptions,
)
from osvhpc.core.errors import OsvhpcError, UsageError

SIZES = ("ram", "unclot_shmem")
_COUNTS = ("vcpus", "vms_per_node", "iocm_min_cores", "iocm_max_cores", "spare_nodes")
_RANGES = (*SIZES, *_COUNTS, "checkpoint")
_OFF = VmOptions(vcpu_pinning="off", unclot=False)


def _bound(key: str, text: str) -> float | None:
    bound = SECTIONS["vm"][key](text.strip(), ".") if text.strip() else None
    if bound is not None and not isinstance(bound, int | float):
        raise ValueError("a number")
    return bound


def read(key: str, text: str, base: str) -> Limit:
    """A number's limit is MOST or LEAST..MOST. Any other is a list of values, or of folders."""
    if key in _RANGES:
        low, _, high = text.rpartition("..")
        least, most = _bound(key, low), _bound(key, high)
        if least is not None and most is not None and least > most:
            raise ValueError("LEAST..MOST, with the smaller first")
        ends = [f"at least {low.strip()}"] * (least is not None)
        ends += [f"at most {high.strip()}"] * (most is not None)
        return Limit(key, " and ".join(ends), least, most)
    lines = text.splitlines()
    allowed = [item for line in lines for item in _items(SECTIONS["vm"][key](line, base))]
    return Limit(key, " or ".join(lines), allowed=tuple(allowed))


def _items(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def _is_within(value: object, allowed: object) -> bool:
    if isinstance(value, str) and isinstance(allowed, str) and os.path.isabs(allowed):
        folder = os.path.join(os.path.realpath(allowed), "")
        return os.path.isabs(value) and os.path.join(os.path.realpath(value), "").startswith(folder)
    return value == allowed


def _permits(limit: Limit, value: object) -> bool:
    if limit.allowed:
        return all(any(_is_within(item, each) for each in limit.allowed) for item in _items(value))
    return not isinstance(value, int | float) or _nearest(limit, value) == value


def _nearest(limit: Limit, value: float) -> float:
    value = value if limit.least is None else max(value, limit.least)
    return value if limit.most is None else min(value, limit.most)


def clamp(settings: Settings, key: str, value: int) -> int:
    """VALUE, which a planner chose for KEY, brought within the site's limit."""
    for limit in settings.limits:
        if limit.key == key:
            value = int(_nearest(limit, value))
    return value


def allows(settings: Settings, key: str, value: object) -> bool:
    """Whether the site lets a planner choose VALUE for KEY."""
    within = all(_permits(limit, value) for limit in settings.limits if limit.key == key)
    return within and key not in settings.site.features_off


def shown(key: str, value: object) -> str:
    """A setting as a user would type it."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) and (key in SIZES or key.endswith(("_size", "_ram"))):
        return values.size_text(value)
    if isinstance(value, float):
        return f"{value:g}"
    return ":".join(map(str, _items(value)))


def _check_pool(settings: Settings, sites_own: VmOptions, key: str) -> None:
    """A name is looked up later, and then in the pool alone."""
    given, pool = getattr(settings.vm, key), settings.cloud.image_pool
    if settings.site.user_images or not given or given == getattr(sites_own, key):
        return
    if "/" in given and not (pool and _is_within(given, pool)):
        raise UsageError(
            f"{key}={given}: this site allows only the images of its pool",
            "give the name of one that `vmgr show images` lists",
        )


def apply(settings: Settings, sites_own: VmOptions, given: Collection[str]) -> Settings:
    """Refuses what is past a limit, and drops what is off. GIVEN are the keys that someone set."""
    changes: dict[str, Any] = {key: getattr(_OFF, key) for key in settings.site.features_off}
    notices = tuple(
        f"{key} is off at this site, and is ignored"
        for key, off in changes.items()
        if getattr(settings.vm, key) not in (off, getattr(sites_own, key))
    )
    for limit in settings.limits:
        value = getattr(settings.vm, limit.key)
        if limit.key == "unclot_shmem":
            value = value or USUAL_SHMEM
        if limit.key in changes or value is None or _permits(limit, value):
            continue
        if limit.key in given:
            raise UsageError(
                f"{limit.key}={shown(limit.key, value)} is past the limit in "
                f"{places.site_settings()}",
                f"give {limit.text}",
            )
        # Nobody set the key, so our default is brought within the limit.
        changes[limit.key] = limit.allowed[0] if limit.allowed else _nearest(limit, value)
    vm = settings.vm._replace(**changes)
    if vm.iocm_min_cores > vm.iocm_max_cores:
        if "iocm_max_cores" in given:
            raise UsageError(
                f"iocm_min_cores={vm.iocm_min_cores} is above iocm_max_cores={vm.iocm_max_cores}",
                "lower the first, or raise the second",
            )
        vm = vm._replace(iocm_max_cores=vm.iocm_min_cores)
    _check_pool(settings, sites_own, "img")
    _check_pool(settings, sites_own, "root")
    return settings._replace(vm=vm, notices=notices)


def is_excluded(site: SiteOptions, host: str) -> bool:
    if not site.excluded_hosts:
        return False
    from fnmatch import fnmatchcase

    names = (host.lower(), host.lower().partition(".")[0])
    return any(fnmatchcase(name, each.lower()) for name in names for each in site.excluded_hosts)


def require_host(site: SiteOptions, host: str) -> None:
    if is_excluded(site, host):
        raise OsvhpcError(
            f"this site runs no guests on {host}",
            f"ask for other nodes; it excludes {', '.join(site.excluded_hosts)}",
        )
