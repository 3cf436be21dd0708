"""One rank: python -m zcore_transformers._run.rank SETTINGS (script | module) NAME ..."""

import json
import os
import runpy
import sys

from zcore_transformers import _ambient
from zcore_transformers._run import patches
from zcore_transformers._run.session import Session


def main() -> None:
    _, settings, kind, name, *arguments = sys.argv
    session = _ambient.session = Session(json.loads(settings))
    patches.install(session)
    sys.argv = [name, *arguments]
    try:
        if kind == "module":
            runpy.run_module(name, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(name))  # as Python has it for a script
            runpy.run_path(name, run_name="__main__")
    except SystemExit as error:
        if not error.code:
            session.finish(name)
        raise
    session.finish(name)


if __name__ == "__main__":
    main()
