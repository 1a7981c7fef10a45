"""Run a script several times in one process, since starting one costs more than a tiny job.

    python in_turn.py ENDINGS.json SCRIPT [flags]

Each ending is the last flags of one run. One that begins `SIGTERM N` gets that signal in the mock's
training call N, and must exit with 143. All others must succeed.
"""

import gc
import json
import runpy
import signal
import sys
from pathlib import Path
from unittest.mock import patch

from poptorch import PoplarExecutor


def run(command):
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def run_until_sigterm(command, last_call):
    calls = []

    def record(*_):
        calls.append(1)
        if len(calls) == last_call:
            signal.raise_signal(signal.SIGTERM)

    with patch.object(PoplarExecutor, "_record", record):
        try:
            run(command)
        except SystemExit as ended:
            assert ended.code == 143, ended.code
        else:
            raise AssertionError("the run went on after SIGTERM")


endings, *command = sys.argv[1:]
for ending in json.loads(Path(endings).read_text()):
    if ending[0] == "SIGTERM":
        run_until_sigterm(command + ending[2:], int(ending[1]))
    else:
        run(command + ending)
    gc.collect()  # frees the mock's IPUs
    if "horovod.torch" in sys.modules:
        sys.modules["horovod.torch"].barrier()  # the next run may read what rank 0 still writes
