"""Checks that each publishable crate has its licence texts, a README, and links that work.

A link in a packaged Markdown file must lead to a packaged file. The README that a registry shows
may have no relative link at all, since the registry would resolve it against a repository.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LICENCES = ["LICENSE-APACHE", "LICENSE-MIT"]
CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments, "--locked", "--quiet"], text=True)


def faults(package: dict[str, Any], root: Path) -> Iterator[str]:
    folder = Path(package["manifest_path"]).parent
    files = set(cargo("package", "--list", "--allow-dirty", "-p", package["name"]).splitlines())
    folders = {str(parent) for file in files for parent in Path(file).parents}

    yield from (f"has no {key}" for key in ("description", "license") if not package[key])
    if package["readme"] not in files:
        yield "has no README"
    for name in LICENCES:
        if name not in files or (folder / name).read_text() != (root / name).read_text():
            yield f"lacks the text of {name}"
    for dependency in package["dependencies"]:
        if dependency["kind"] != "dev" and dependency["req"] == "*":
            yield f"names no version of {dependency['name']}"
    for page in sorted(file for file in files if file.endswith(".md")):
        for link in RELATIVE_LINK.findall(CODE.sub("", (folder / page).read_text())):
            if page == package["readme"]:
                yield f"{page} has the relative link {link}"
            elif os.path.normpath(Path(page).parent / link) not in files | folders:
                yield f"{page} links to {link}, which is not in the package"


if __name__ == "__main__":
    workspace = json.loads(cargo("metadata", "--no-deps", "--format-version=1"))
    found = [
        f"{package['name']}: {fault}"
        for package in workspace["packages"]
        if package["publish"] != []
        for fault in faults(package, Path(workspace["workspace_root"]))
    ]
    sys.exit("\n".join(found) or None)
