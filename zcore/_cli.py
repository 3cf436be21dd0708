"""The `zcore` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any

from zcore._kernel.errors import ZcoreError
from zcore._kernel.registry import Plugin, Registry


class Plugins:
    """List the installed plugins, what each provides, and any faults."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        pass

    def run(self, arguments: argparse.Namespace) -> int:
        registry = Registry()
        reports = [_report(registry, plugin) for plugin in registry.plugins]
        if arguments.json:
            print(json.dumps({"plugins": reports}, indent=2))
        else:
            for report in reports:
                print(report["distribution"], report["version"])
                rows = [(kind, ", ".join(names)) for kind, names in report["provides"].items()]
                rows += [("status", report["status"])] if report["status"] else []
                for label, text in rows + [("ERROR", error) for error in report["errors"]]:
                    print(f"  {label:11} {text}")
        return int(any(report["errors"] for report in reports))


def _report(registry: Registry, plugin: Plugin) -> dict[str, Any]:
    errors, status = [], None
    if plugin.error:
        errors.append(f"{plugin.distribution} {plugin.error}")
    else:
        for kind, factories in plugin.provides.items():
            for name in factories:
                try:
                    registry.load(kind, name)
                except ZcoreError as error:
                    errors.append(str(error))
        try:
            status = plugin.status() if plugin.status else None
        except Exception as error:
            errors.append(f"zcore_status failed: {error!r}")
    return {
        "distribution": plugin.distribution,
        "version": plugin.version,
        "provides": {kind: sorted(factories) for kind, factories in plugin.provides.items()},
        "status": status,
        "errors": errors,
    }


def main(argv: Sequence[str] | None = None) -> int:
    registry = Registry()
    chooser = argparse.ArgumentParser(prog="zcore", description="Tools of zcore and its plugins.")
    chooser.add_argument("command", choices=registry.names("commands"))
    chooser.add_argument("arguments", nargs=argparse.REMAINDER, help="see zcore COMMAND --help")
    argv = sys.argv[1:] if argv is None else argv
    chosen = chooser.parse_args(argv[:1])
    try:
        # Only the chosen command is imported, so a broken one spoils no other.
        command = registry.create("commands", chosen.command, {})
        parser = getattr(command, "parser", None)
        if not isinstance(parser, argparse.ArgumentParser):
            parser = argparse.ArgumentParser()
            parser.add_argument("--json", action="store_true", help="print JSON")
        parser.prog, parser.description = f"zcore {chosen.command}", command.__doc__
        command.add_arguments(parser)
        return command.run(parser.parse_args(argv[1:]))
    except ZcoreError as error:
        print(f"zcore: {error}", file=sys.stderr)
        return 2
