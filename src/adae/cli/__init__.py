"""The `adae` command: its messages, its signals and its exit status."""

import errno
import logging
import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from cyclopts import CycloptsError

from adae._common import logger, spelling
from adae._files import scratch_folders
from adae.cli._commands import app
from adae.cli._flags import as_flag

STOPS = {"SIGINT": "Interrupted", "SIGTERM": "Terminated", "SIGHUP": "Hung up"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status: 2 for wrong arguments, 1 for any other refusal."""
    with ExitStack() as undo:
        undo.callback(spelling.reset, spelling.set(as_flag))
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("adae: %(message)s"))
        undo.callback(logger.removeHandler, handler)
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.INFO)
        for number in signal.Signals:
            if number.name in STOPS and signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP
                undo.callback(signal.signal, number, signal.signal(number, _stop))
        try:
            command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
            command(*bound.args, **bound.kwargs)
        except CycloptsError as error:
            return _fail(f"{error} See adae --help.", 2)
        except (ValueError, OSError, FloatingPointError, MemoryError) as error:
            return _fail(_explain(error), 1)
    return 0


def _stop(number: int, frame: object) -> None:
    """Exit without raising: Python drops an exception that lands in one of h5py's many finalisers."""
    for folder in list(scratch_folders):
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # after a hang-up there is no terminal
        os.write(2, f"\nadae: error: {STOPS[signal.Signals(number).name]}.\n".encode())
    os._exit(128 + number)


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "The output does not fit: the disk is full, or a quota or file size limit is reached."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"Out of memory. {error}" if isinstance(error, MemoryError) else str(error)


def _fail(message: str, status: int) -> int:
    lines = [" ".join(line.split()) for line in message.splitlines() if line.strip()]
    print(f"adae: error: {' | '.join(lines)}", file=sys.stderr)
    return status
