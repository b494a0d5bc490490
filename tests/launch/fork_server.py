"""Imports TensorFlow once, and then runs the launcher in a fork for each line of its input."""

import atexit
import json
import os
import runpy
import sys

from common.base import backend  # noqa: F401

for line in sys.stdin:
    words, folder, variables = json.loads(line)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    os.setsid()
    os.chdir(folder)
    os.environ.update(variables)
    for number, name in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.argv[1:], status = words, 0
    try:
        runpy.run_module("common.launch", run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        status = ending.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)
