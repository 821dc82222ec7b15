"""A job's own network: on each node a bridge of taps, joined by a VXLAN on the site's bridge."""

from __future__ import annotations

import json
import re
from typing import NamedTuple

from osvhpc.core import tools
from osvhpc.core.config.options import SiteOptions

_HALF = 1 << 23
_SPREAD = 2654435761  # keeps the ids of consecutive job arrays from overlapping
_OVERHEAD = 50
_LAST_ROOT_PORT = 1023


class JobBridge(NamedTuple):
    number: int
    guests: int

    @property
    def bridge(self) -> str:
        return f"ovb{self.number:06x}"

    @property
    def vxlan(self) -> str:
        return f"ovx{self.number:06x}"

    @property
    def taps(self) -> list[str]:
        return [f"ovt{self.number:06x}-{index}" for index in range(self.guests)]

    @property
    def table(self) -> str:
        return f"osvhpc_{self.number:06x}"


def number_of(job: str) -> int:
    """The job's VXLAN id. Prologues cannot talk to each other, so each derives it from JOB."""
    number, *member = map(int, re.findall("[0-9]+", job.partition(".")[0]))
    return _HALF + (number * _SPREAD + member[0]) % _HALF if member else number % _HALF


def _chain(hook: str, rule: str) -> str:
    return f"chain {hook} {{\ntype filter hook {hook} priority 0\n{rule}\n}}\n"


def _rules(network: JobBridge, site: SiteOptions) -> str:
    names = ", ".join(f'"{name}"' for name in (network.vxlan, *network.taps))
    ours = f"iifname {{ {names} }}"
    # A tap's owner can forge any frame, so none may reach the host.
    to_host = _chain("input", f"{ours} drop")
    # Any user can send UDP, so the VXLAN takes only what comes from a port that needs root.
    forged = _chain("input", f"udp dport {site.vxlan_port} udp sport > {_LAST_ROOT_PORT} drop")
    return (
        f"table bridge {network.table} {{\n{to_host}}}\ntable ip {network.table} {{\n{forged}}}\n"
    )


def _links(network: JobBridge, site: SiteOptions, uid: int, mtu: int) -> list[str]:
    ends = f"group {site.vxlan_group} dev {site.bridge} dstport {site.vxlan_port}"
    lines = [
        f"link add {network.bridge} type bridge mcast_snooping 0",
        f"link add {network.vxlan} type vxlan id {network.number} {ends} ttl 8"
        f" srcport 512 {_LAST_ROOT_PORT}",
        *(f"tuntap add {tap} mode tap user {uid}" for tap in network.taps),
    ]
    for name in (network.vxlan, *network.taps):
        lines += [f"link set {name} mtu {mtu} master {network.bridge} arp off up"]
    return [*lines, f"link set {network.bridge} arp off up"]


def _ip(lines: list[str]) -> None:
    tools.run(["ip", "-batch", "-"], "iproute2", data="\n".join([*lines, ""]).encode())


def _present() -> dict[str, int]:
    """This node's interfaces, and the MTU of each."""
    links = json.loads(tools.run(["ip", "-json", "link"], "iproute2"))
    return {link["ifname"]: link["mtu"] for link in links}


def create(network: JobBridge, site: SiteOptions, uid: int) -> int:
    """Returns the MTU that guests may use."""
    if site.bridge not in (present := _present()):
        raise tools.ToolError(f"the site's bridge {site.bridge} does not exist")
    mtu = min(present[site.bridge or ""] - _OVERHEAD, 65000)
    tools.run(["nft", "-f", "-"], "nftables", data=_rules(network, site).encode())
    _ip(_links(network, site, uid, mtu))
    return mtu


def remove(network: JobBridge) -> None:
    """Removes as much of it as is there."""
    present = _present()
    names = [name for name in (*network.taps, network.vxlan, network.bridge) if name in present]
    _ip([f"link delete {name}" for name in names])
    # Adding a table first makes deleting it succeed whether or not it was there.
    steps = [(verb, family) for family in ("bridge", "ip") for verb in ("add", "delete")]
    text = "".join(f"{verb} table {family} {network.table}\n" for verb, family in steps)
    tools.run(["nft", "-f", "-"], "nftables", data=text.encode())
