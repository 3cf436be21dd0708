"""Runs Python with this checkout's packages and no installation: python from_source.py SCRIPT or -m MODULE ...

It needs no network, pip or setuptools, and changes nothing in the interpreter's environment. The packages are laid out
in a temporary folder, as pip would lay them out. This file may use the standard library only.
"""

import ast
import importlib
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

if sys.version_info < (3, 11):  # noqa: UP036  # this runs under whichever interpreter it is given
    sys.exit(f"zcore needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}.")

import tomllib

ROOT = Path(__file__).resolve().parents[1]
OPTIONAL = ("zcore-transformers", "zcore-lightning")


def unmet(requirement: str) -> str | None:
    """What is wrong with a requirement such as "torch>=2.11,<3", if anything is. Its module has its name."""
    name = re.split(r"[<>=]", requirement)[0]
    try:
        found = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return f"{requirement} is not installed"
    for sign, bound in re.findall(r"(>=|<)([\d.]+)", requirement):
        if (_release(found) >= _release(bound)) != (sign == ">="):
            return f"{requirement} is needed, and {found} is installed"
    try:
        importlib.import_module(name.replace("-", "_"))  # which shows whether its own requirements are there
    except Exception as error:
        return f"{name} cannot be imported ({error})"
    return None


def _release(version: str) -> list[int]:
    """Its leading numbers, so that a vendor's "2.11.0a0+git1234" counts as 2.11.0."""
    return [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]


def lay_out(source: Path, project: dict[str, Any], site: Path) -> None:
    """Copy a distribution's package, and write the metadata through which zcore finds its plugins."""
    for package in source.glob("zcore*/__init__.py"):
        ignored = shutil.ignore_patterns("__pycache__", "*.so")
        shutil.copytree(package.parent, site / package.parent.name, ignore=ignored)
    metadata = site / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    entries = project.get("entry-points", {}).get("zcore", {})
    (metadata / "entry_points.txt").write_text("\n".join(["[zcore]", *map(" = ".join, entries.items())]))


def compile_libraries(source: Path, site: Path) -> None:
    """Build the plain C libraries that a setup.py declares. The packages work without them, more slowly."""
    for node in ast.walk(ast.parse((source / "setup.py").read_text())):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "Extension":
            name = ast.literal_eval(node.args[0])
            options = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
            library = site.joinpath(*name.split(".")).with_suffix(".so")
            command = [*shlex.split(os.environ.get("CC") or "cc"), "-shared", "-fPIC", *options["extra_compile_args"]]
            try:
                subprocess.run([*command, *options["sources"], "-o", library, "-lm"], cwd=source, check=True)
            except (OSError, subprocess.CalledProcessError):
                print(f"Skipping {name}: the C compiler {command[0]} is missing, or failed.", flush=True)


def install(root: Path, site: Path) -> str:
    """Lay a checkout's packages out in a folder. Returns the PYTHONPATH that finds them first."""
    projects, missing = {}, dict[str, None]()
    for source in [root, *sorted(root.glob("plugins/*")), root / "model_zoo"]:
        project = tomllib.loads((source / "pyproject.toml").read_text())["project"]
        faults = [fault for each in project["dependencies"] if not each.startswith("zcore") and (fault := unmet(each))]
        if faults and project["name"] in OPTIONAL:
            print(f"Skipping {project['name']}: {'; '.join(faults)}.", flush=True)
        else:
            projects[source] = project
            missing |= dict.fromkeys(faults)
    if missing:
        sys.exit(
            f"zcore cannot run with {sys.executable}: {'; '.join(missing)}. Install what is missing there, or put "
            "its wheel on PYTHONPATH if it is pure Python."
        )
    for source, project in projects.items():
        lay_out(source, project, site)
        if (source / "setup.py").exists():
            compile_libraries(source, site)
    return os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))


def main() -> int:
    sys.dont_write_bytecode = True
    with tempfile.TemporaryDirectory(prefix="zcore-site-") as site:
        environment = os.environ | {"PYTHONPATH": install(ROOT, Path(site)), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.run([sys.executable, *sys.argv[1:]], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
