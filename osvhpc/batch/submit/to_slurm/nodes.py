"""A PBS request's nodes, CPUs, GPUs and memory, as sbatch's options."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from osvhpc.batch.submit import chunks, qsub
from osvhpc.batch.submit.chunks import Chunk
from osvhpc.batch.submit.qsub import Option
from osvhpc.batch.submit.to_slurm import notes

_COUNTS = ("procs", "mppwidth", "size", "mpiprocs", "ncpus")
"""Resources that ask for CPUs, but not for nodes. The first that is given counts."""
_FOR_EACH_TASK = {
    "mppnppn": "ntasks-per-node",
    "tpn": "ntasks-per-node",
    "mppdepth": "cpus-per-task",
}
_MEMORY = ("mem", "pmem", "vmem", "pvmem")
READS = ("select", "nodes", "ppn", "place", "ngpus", "gpus", *_COUNTS, *_FOR_EACH_TASK, *_MEMORY)
_ARRANGEMENTS = ("free", "pack", "scatter", "vscatter")


def is_sized(options: Sequence[Option]) -> bool:
    return bool(chunks.source(options) or qsub.listed(options).keys() & _COUNTS)


def _megabytes(size: int, shares: int = 1) -> str:
    return f"{-(-size // (shares << 20))}M"


def _cpus(chunk: Chunk) -> int:
    return chunk.cpus or max(chunk.ranks, 1) * (chunk.threads or 1)


def _merged(parts: Sequence[Chunk]) -> list[tuple[Chunk, list[str]]]:
    """Neighbours that are alike become one, with the hosts that they name."""
    merged = []
    for kind, group in itertools.groupby(parts, lambda c: c._replace(count=0, host=None, other=())):
        alike = list(group)
        hosts = [each.host for each in alike if each.host]
        merged.append((kind._replace(count=sum(each.count for each in alike)), hosts))
    return merged


def _combined(parts: Sequence[Chunk], count: int, total: Callable[[list[int]], int]) -> Chunk:
    """COUNT nodes, each with the TOTAL of what the chunks ask for."""
    weights = [each.count if total is sum else 1 for each in parts]

    def of(amount: Callable[[Chunk], int]) -> int:
        return total([amount(each) * weight for each, weight in zip(parts, weights, strict=True)])

    features = tuple(dict.fromkeys(name for each in parts for name in each.features))
    memory, gpus = of(lambda each: each.memory or 0) or None, of(lambda each: each.gpus)
    return Chunk(count, of(_cpus), of(lambda each: each.ranks), None, memory, gpus, None, features)


def _on_nodes(chunk: Chunk, hosts: Sequence[str]) -> Iterator[tuple[str, str]]:
    # With --overcommit, Slurm gives a node one CPU. So ranks beyond the CPUs are not asked for.
    cpus = _cpus(chunk)
    ranks = min(max(chunk.ranks, 1), cpus)
    yield "nodes", str(chunk.count)
    if hosts:
        yield "nodelist", ",".join(dict.fromkeys(hosts))
    yield "ntasks-per-node", str(ranks)
    if cpus // ranks > 1:
        yield "cpus-per-task", str(cpus // ranks)
    if cpus % ranks:
        yield "mincpus", str(cpus)
    if chunk.gpus:
        yield "gres", f"gpu:{chunk.gpus}"
    if chunk.features:
        yield "constraint", "&".join(chunk.features)
    if chunk.memory:
        yield "mem", _megabytes(chunk.memory)


def _anywhere(chunk: Chunk) -> Iterator[tuple[str, str]]:
    """A chunk of one rank is what Slurm calls a task, and several may share a node."""
    yield "ntasks", str(chunk.count)
    if _cpus(chunk) > 1:
        yield "cpus-per-task", str(chunk.cpus)
    if chunk.gpus:
        yield "gpus-per-task", str(chunk.gpus)
    if chunk.memory:
        yield "mem-per-cpu", _megabytes(chunk.memory, _cpus(chunk))


class Nodes:
    """Its components are those of a heterogeneous job. Most jobs have one."""

    def __init__(self, options: Sequence[Option], notify: Callable[[str], None]) -> None:
        self._options, self._notify = options, notify
        self._left = {name: each for name, each in qsub.listed(options).items() if name in READS}
        self._parts: Sequence[Chunk] = ()
        self._tasks = 1
        self.components: list[list[Option]] = [[]]

    @property
    def crowded(self) -> dict[int, Chunk]:
        """The components that have more ranks than CPUs, by number."""
        return {n: each for n, each in enumerate(self._parts) if each.ranks > _cpus(each)}

    def _add(self, name: str, value: str, given: Option) -> None:
        for component in self.components:
            component.append(Option(name, value, given.place))

    def _has(self, *names: str) -> bool:
        return any(each.name in names for component in self.components for each in component)

    def _from_chunks(self, given: Option, *, apart: bool, uniform: bool) -> None:
        parts, place = chunks.read(self._options), chunks.placement(self._options)
        for name in (given.name, "ppn") if given.name == "nodes" else (given.name,):
            self._left.pop(name, None)
        for word in dict.fromkeys(word for each in parts for word in each.other):
            cure = "to choose nodes by a feature, give vsub --constraint=FEATURE"
            self._notify(notes.ignored(given, word, cure if "=" in word else ""))
        kinds = _merged(parts)
        hosts = [host for _, its_hosts in kinds for host in its_hosts]
        if apart and hosts:  # Slurm sorts a component's hosts, which would mix their guests up
            if uniform:
                cure = "ask for the nodes by number, or give all the same guests"
                raise notes.refused(given, "named hosts with unlike guests in such a job", cure)
            kinds = [kind for each in parts for kind in _merged([each])]
        elif "pack" in place or len(set(hosts)) == 1 < len(hosts) == len(parts):
            kinds = [(_combined(parts, 1, sum), hosts)]
        elif len(kinds) > 1 and uniform:
            kinds = [(_combined(parts, sum(each.count for each in parts), max), hosts)]
            self._notify(given.about("every node gets as much as the largest chunk asks for"))
        self._parts = [kind for kind, _ in kinds]
        apart |= given.name == "nodes" or len(kinds) > 1 or bool({"scatter", "vscatter"} & {*place})
        self.components = []
        for kind, its_hosts in kinds:
            is_free = kind.cpus and kind.ranks == 1 and kind.count > 1 and not (apart or its_hosts)
            pairs = _anywhere(kind) if is_free else _on_nodes(kind, its_hosts)
            self.components.append([Option(*pair, given.place) for pair in pairs])

    def _from_count(self, given: Option, largest_node: Callable[[], int | None]) -> None:
        """`ncpus` means one node, except at sites where it may be more than any node has."""
        count = self._tasks = chunks.number(self._left.pop(given.name))
        cpus = chunks.number(self._left.pop("ncpus")) if "ncpus" in self._left else count
        if given.name == "ncpus" and count <= (largest_node() or count):
            self._parts = [Chunk(1, count, count)]
            self.components = [[Option(*it, given.place) for it in _on_nodes(self._parts[0], [])]]
            return
        self._add("ntasks", str(count), given)
        if cpus // count > 1:
            self._add("cpus-per-task", str(cpus // count), given)
            self._tasks = cpus
        for name in [name for name in _FOR_EACH_TASK if name in self._left]:
            each = self._left.pop(name)
            self._add(_FOR_EACH_TASK[name], str(chunks.number(each)), each)

    def _place(self) -> None:
        given = self._left.pop("place", Option("place", ""))
        for word in chunks.placement(self._options):
            if word in ("excl", "exclhost"):
                self._add("exclusive", "", given)
            elif word not in (*_ARRANGEMENTS, "shared"):
                self._notify(notes.ignored(given, f"place={word}"))

    def _gpus(self) -> None:
        """Beside the chunks, they are the whole job's."""
        for name in ("ngpus", "gpus"):
            if name in self._left and not self._has("gres", "gpus", "gpus-per-task"):
                given = self._left.pop(name)
                count = chunks.number(given._replace(value=given.value.partition(":")[0]), 0)
                nodes = sum(each.count for each in self._parts)
                if count and self._has("nodes"):
                    self._add("gres", f"gpu:{-(-count // nodes)}", given)
                elif count:
                    self._add("gpus", str(count), given)

    def _memory(self) -> None:
        """Slurm takes one amount. Real memory goes before virtual, and more before less."""
        asked = [self._left[name] for name in _MEMORY if name in self._left]
        asked = [each for each in asked if "v" not in each.name] or asked
        if not asked or self._has("mem", "mem-per-cpu"):
            return
        cpus = sum(each.count * _cpus(each) for each in self._parts) or self._tasks
        given = max(asked, key=lambda it: chunks.size(it) * (cpus if it.name[0] == "p" else 1))
        if not (size := chunks.size(self._left.pop(given.name))):
            return
        if given.name[0] == "p":  # for each process
            self._add("mem-per-cpu", _megabytes(size), given)
        elif len(self.components) == 1 and not self._has("ntasks"):  # PBS's is for the whole job
            self._add("mem", _megabytes(size, self._parts[0].count if self._parts else 1), given)
        else:
            self._add("mem-per-cpu", _megabytes(size, cpus), given)

    def translate(
        self, largest_node: Callable[[], int | None], *, apart: bool, uniform: bool
    ) -> list[list[Option]]:
        """APART is for chunks with unlike guests. UNIFORM rules a heterogeneous job out."""
        if given := chunks.source(self._options):
            self._from_chunks(given, apart=apart, uniform=uniform)
        elif counts := [self._left[name] for name in _COUNTS if name in self._left]:
            self._from_count(counts[0], largest_node)
        self._place()
        self._gpus()
        self._memory()
        for name, each in self._left.items():
            what = "memory" if name in _MEMORY else "nodes"
            reason = f"Slurm takes one request for {what}, and gets the other"
            self._notify(each.about(f"-l {name}={each.value} is ignored: {reason}"))
        return self.components
