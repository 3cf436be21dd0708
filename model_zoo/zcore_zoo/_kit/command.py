"""`zcore check`."""

import argparse
import json
import tomllib
from typing import Any

import zcore
from zcore_zoo._kit import KINDS


class Check:
    """Run a strategy against the model zoo, and compare it with plain PyTorch."""

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("kind", choices=KINDS)
        parser.add_argument("name")
        parser.add_argument("--option", action="append", default=[], metavar="KEY=VALUE", help="a value is TOML")
        parser.add_argument("--models", metavar="NAME_OR_TAG", help="only these zoo entries")
        parser.add_argument("--ranks", type=int, nargs="+", default=[2])
        parser.add_argument("--device", default="cpu", help='"sim" is the simulated device')
        parser.add_argument("--all", action="store_true", help="every entry at every stage and number of ranks")

    def run(self, arguments: argparse.Namespace) -> int:
        from zcore_zoo._kit.checks import checks

        try:
            table = tomllib.loads("\n".join(arguments.option)) | {"name": arguments.name}
        except tomllib.TOMLDecodeError as error:
            raise zcore.ZcoreError(f"--option takes TOML such as bits=8 or 'dir=\"/tmp\"': {error}") from None
        options = {"models": arguments.models, "ranks": arguments.ranks, "device": arguments.device}
        results: list[dict[str, Any]] = []
        for check in checks(arguments.kind, table, exhaustive=arguments.all, **options):
            failure = None
            try:
                check.run()
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
            results.append({"id": check.id, "passed": failure is None, "error": failure})
            if not arguments.json:
                print(f"ok    {check.id}" if failure is None else f"FAIL  {check.id}\n      {failure}", flush=True)
        failed = sum(not result["passed"] for result in results)
        if arguments.json:
            print(json.dumps({"passed": len(results) - failed, "failed": failed, "checks": results}, indent=2))
        else:
            print(f"{len(results) - failed} passed, {failed} failed")
        return int(failed > 0)
