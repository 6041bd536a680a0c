"""Checks that imports run one way, and that only `os` modules name the system's crates.

Two modules with the same parent may not import each other, directly or round a longer circle.
A module and its own children may. A name that a parent re-exports counts as its child's.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]

CRATES = ["tracker", "alloc", "arena", "spill", ".", "datafusion", "ballista"]
SYSTEM_USERS = [*CRATES, "examples/operators", "examples/weir", "bench"]
SYSTEM_CRATE = re.compile(r"\b(libc|rustix|procfs|procfs_core|io_uring)::")
COMMENT_OR_STRING = re.compile(r'//[^\n]*|\'"\'|"(?:\\.|[^"\\])*"', re.DOTALL)
UNIT_TESTS = re.compile(r"#\[cfg\((?:all\()?test\b[^\n]*\nmod \w+ \{.*", re.DOTALL)
USE = re.compile(r"\buse\s+([^;]+);")
INLINE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def sources(crate: Path) -> dict[Module, str]:
    """The code of each module, without comments, strings and tests."""
    found = {}
    for file in sorted((crate / "src").rglob("*.rs")):
        parts = file.relative_to(crate / "src").with_suffix("").parts
        if not any(part.endswith(("tests", "testing")) for part in parts):
            code = UNIT_TESTS.sub("", COMMENT_OR_STRING.sub("", file.read_text()))
            found[parts[:-1] if parts[-1] in ("mod", "lib", "main") else parts] = code
    return found


def used_paths(code: str) -> Iterator[Module]:
    """Each path of each `use` tree."""
    for tree in USE.findall(code):
        prefixes: list[Module] = [()]
        path: Module = ()
        for token in re.findall(r"\w+|[{},*]", re.sub(r"\bas\s+\w+", "", tree) + ","):
            if token == "{":
                prefixes.append(prefixes[-1] + path)
            elif token not in ",}":
                path += (token,)
                continue
            elif path:
                yield prefixes[-1] + path
            if token == "}":
                prefixes.pop()
            path = ()


def defining_module(path: Module, start: Module, modules: dict[Module, str]) -> Module | None:
    """Where `path`, as written in `start`, leads. `None` if it leaves the crate."""
    if path[0] not in ("crate", "super", "self") and (*start, path[0]) not in modules:
        return None
    here = start
    for name in path:
        if name in ("crate", "super", "self"):
            here = {"crate": (), "super": here[:-1], "self": here}[name]
        elif (*here, name) in modules:
            here += (name,)
        else:
            for used in used_paths(modules[here]):
                if used[-1] == name and (here, used) != (start, path):
                    return defining_module(used, here, modules)
            break
    return here


def circle(modules: dict[Module, str]) -> list[Module]:
    """One circle of imports among siblings, or nothing."""
    imports: dict[Module, set[Module]] = defaultdict(set)
    for module, code in modules.items():
        inline = (tuple(path.split("::")) for path in INLINE_PATH.findall(USE.sub("", code)))
        for path in (*used_paths(code), *inline):
            target = defining_module(path, module, modules) or ()
            for depth, (ours, theirs) in enumerate(zip(module, target, strict=False), 1):
                if ours != theirs:
                    imports[module[:depth]].add(target[:depth])
                    break
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return []


def faults(root: Path) -> Iterator[str]:
    for crate in SYSTEM_USERS:
        modules = sources(root / crate)
        if not modules:
            yield f"{crate}: no sources"
        if crate in CRATES and (found := circle(modules)):
            yield f"{crate}: " + " imports ".join("::".join(module) for module in found)
        for module, code in modules.items():
            if module[:1] != ("os",) and (named := SYSTEM_CRATE.search(code)):
                yield f"{crate}: {'::'.join(module) or 'the root'} names {named[1]} outside `os`"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path.cwd())) or None)
