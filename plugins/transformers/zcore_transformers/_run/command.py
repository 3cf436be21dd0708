"""The command itself."""

import argparse
import json
import sys
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

import zcore


class Run:
    """Start a script's ranks with torchrun. In them, every Accelerator and every Trainer trains on zcore."""

    def __init__(self) -> None:
        self.parser = torchrun.get_args_parser()

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.usage = "zcore run [--settings FILE] [torchrun's options] (SCRIPT | -m MODULE) ..."
        parser.add_argument("--settings", metavar="FILE", help="TOML, DeepSpeed's JSON or Accelerate's YAML")

    def run(self, arguments: argparse.Namespace) -> int:
        if arguments.no_python or arguments.run_path:
            option = "--no-python" if arguments.no_python else "--run-path"
            raise zcore.ZcoreError(f"{option} does not go with zcore run, which starts Python itself.")
        script = arguments.training_script
        if not arguments.module and not Path(script).exists():
            raise zcore.ZcoreError(f"There is no script {script}. For a module, put -m before its name.")
        settings = {} if arguments.settings is None else zcore.load_settings(arguments.settings)
        target = ["module" if arguments.module else "script", script, *arguments.training_script_args]
        arguments.training_script_args = [json.dumps(settings, default=str), *target]
        arguments.module, arguments.training_script = True, "zcore_transformers._run.rank"
        try:
            torchrun.run(arguments)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            print(f"zcore run: rank {rank} of {script} ended with status {failure.exitcode}.", file=sys.stderr)
            return 1
        return 0
