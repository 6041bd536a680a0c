"""What runs in the guest, and what must come of it. Most cases give weir no memory limit."""

from dataclasses import dataclass, replace

# At this scale most queries spill in 64 MiB.
SCALE = "0.2"

QUERIES = ["top-orders", "agg", "join", "sort", "q13", "q18"]
SORT_TO_FILE = "sort-to-file"


@dataclass(frozen=True)
class Case:
    """One run of weir in a cgroup of its own. `before` and `during` call functions of `init`."""

    name: str
    query: str
    cgroup_mib: int = 64
    huge_pages: str = "always"
    options: str = ""
    before: str = ""
    during: str = ""
    # The bounds of the limit that weir has at the end. The default is 90% of the cgroup.
    limit_mib: tuple[float, float] | None = None
    least_capacity_mib: int = 0
    least_peak_mib: int = 0
    least_slab_mib: int = 0
    # Where they are always on, only a large process should get any.
    gets_huge_pages: bool = False
    threads: int | None = None
    spills: bool | None = None
    # The bounds of what is spilled to the page cache. None is for a container that changes.
    cached_mib: tuple[float, float] | None = (0, 0)
    # Some of the spill must bypass the page cache too.
    overflows: bool = False
    # A pattern for the message, if weir must fail.
    error: str | None = None
    # The case whose capacity this one must match.
    twin: str | None = None


def default_limit(cgroup_mib: int) -> tuple[float, float]:
    return cgroup_mib * 0.9 - 0.01, cgroup_mib * 0.9 + 0.01


def in_modes(case: Case, others: list[str]) -> list[Case]:
    """The case with huge pages always on, and its twins in the `others` modes."""
    always = replace(case, name=f"{case.name}-always")
    twins = (replace(case, name=f"{case.name}-{mode}", huge_pages=mode) for mode in others)
    return [always, *(replace(twin, twin=always.name) for twin in twins)]


def in_64_mib(query: str, others: list[str]) -> list[Case]:
    spills = True if query in ("agg", "sort", SORT_TO_FILE) else None
    return in_modes(Case(query, query, least_capacity_mib=30, spills=spills), others)


def on_threads(threads: int) -> list[Case]:
    """weir starts a thread only for each 16 MiB that tasks can have."""
    name, options = f"{threads}-threads", f"--threads {threads}"
    case = Case(name, "agg", 64 + 20 * threads, options=options, threads=threads)
    return in_modes(case, ["madvise"])


TMPFS = Case("tmpfs", "agg", 96, before="fill_tmpfs 40", limit_mib=(48, 53), spills=True)
SLAB = Case("slab", "agg", before="fill_slab 60000", least_slab_mib=32, least_capacity_mib=30)
LOWERED = Case(
    "lowered", "sort", 256, during="resize_at 24 80", limit_mib=default_limit(80), spills=True
)
RAISED = Case(
    "raised",
    "sort",
    during="resize_at 16 256",
    limit_mib=default_limit(256),
    least_peak_mib=64,
    cached_mib=None,
)
# The limit leaves about 160 MiB spare, and the cache takes a tenth of that. The sort reads nothing
# back until it has written everything, so it reuses no page.
SPARE = Case(
    "spare",
    "sort",
    256,
    options="--memory-limit 56MiB",
    limit_mib=(56, 56),
    least_capacity_mib=26,
    cached_mib=(8, 20),
    overflows=True,
)
# The same, but another process takes all of the spare memory once some of it is dirty.
CROWDED = replace(SPARE, name="crowded", during="crowd_at 6 180", cached_mib=(6, 20))
LARGE = Case("large", "q13", 1536, gets_huge_pages=True)
SPACE = Case("a space", "q13", before="mount_own_cgroup_only")
FULL_DISK = Case("full-disk", "sort", options="--spill-dir /small", error="disk is full.* /small")
READ_ONLY = Case("read-only", "q13", before="make_disks_read_only", spills=False)
READ_ONLY_SPILL = Case(
    "read-only-spill", "sort", before="make_disks_read_only", error="read-only.*--spill-dir"
)


def select(version: int, full: bool) -> list[Case]:
    """The cases for one version of cgroups."""
    container = [TMPFS, SLAB, LOWERED, RAISED, SPARE, CROWDED, LARGE, SPACE]
    disks = [FULL_DISK, READ_ONLY, READ_ONLY_SPILL]
    if full:
        modes = ["madvise", "never"] if version == 2 else ["madvise"]
        queries = [case for query in [*QUERIES, SORT_TO_FILE] for case in in_64_mib(query, modes)]
        return queries + container + (on_threads(8) + on_threads(16) + disks) * (version == 2)
    if version == 1:
        queries = in_64_mib("join", ["never"]) + in_64_mib(SORT_TO_FILE, [])
        return queries + [TMPFS, SLAB, LOWERED, SPARE, CROWDED]
    queries = [
        case
        for query in [*QUERIES, SORT_TO_FILE]
        for case in in_64_mib(query, ["madvise"] if query in ("join", SORT_TO_FILE) else [])
    ]
    return queries + container + disks
