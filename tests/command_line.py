"""Runs ust-dist's entry point in the test's own process, which spares the start of an interpreter."""

import logging
import os
import signal
import sys
from contextlib import ExitStack, chdir, redirect_stderr, redirect_stdout
from io import StringIO
from subprocess import CompletedProcess
from unittest.mock import patch

import pytest

from ust_dist.cli.main import main


def _refuse_to_restart(*arguments):
    pytest.fail("This command replaces its process with mpiexec. Give cli() process=True.")


def run_in_this_process(arguments, folder):
    """The command's exit status and what it printed. Whatever it changes in the process is put back."""
    command = ["ust-dist", *map(str, arguments)]
    log = logging.getLogger("ust_dist")
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.WARNING)
        # Away from pytest's handlers, warnings go to standard error, as they do in a new process.
        stack.enter_context(patch.object(log, "propagate", False))
        stack.enter_context(patch.object(log, "handlers", []))
        stack.enter_context(patch.object(sys, "argv", command))
        stack.enter_context(patch.object(os, "execve", _refuse_to_restart))
        stack.enter_context(patch.dict(os.environ))
        stack.enter_context(chdir(folder))
        output = stack.enter_context(redirect_stdout(StringIO()))
        errors = stack.enter_context(redirect_stderr(StringIO()))
        with pytest.raises(SystemExit) as leaving:
            main()
    return CompletedProcess(command, leaving.value.code or 0, output.getvalue(), errors.getvalue())
