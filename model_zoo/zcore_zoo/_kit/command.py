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
            failure = skipped = None
            try:
                skipped = check.run()
            except AssertionError as error:
                failure = str(error)
            results.append({"id": check.id, "passed": failure is None, "error": failure, "skipped": skipped})
            if not arguments.json:
                print(_line(check.id, failure, skipped), flush=True)
        failed, left_out = (sum(result[key] is not None for result in results) for key in ("error", "skipped"))
        counts = {"passed": len(results) - failed - left_out, "failed": failed, "skipped": left_out}
        if arguments.json:
            print(json.dumps(counts | {"checks": results}, indent=2))
        else:
            if arguments.device == "cpu":
                print("Nothing ran on a device. To find missing waits and misplaced tensors, add --device sim.")
            print(", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count or outcome != "skipped"))
        return int(failed > 0)


def _line(name: str, failure: str | None, skipped: str | None) -> str:
    if failure:
        return f"FAIL  {name}\n      {failure}"
    return f"skip  {name}\n      It was skipped because {skipped}" if skipped else f"ok    {name}"
