"""Log lines in Kaldi's style, which recipes grep for LOG, WARNING and ERROR."""

import logging
import sys

from bridge import __version__

_LOGGER = logging.getLogger("bridge")


def verbose_level(verbose: int) -> int:
    """The logging level of Kaldi's VLOG[verbose]."""
    return max(logging.INFO - verbose, 1)


def set_verbosity(verbose: int) -> None:
    """Show VLOG lines up to `verbose`."""
    _LOGGER.setLevel(verbose_level(max(verbose, 0)))


def log_only_faults() -> None:
    """Show only warnings and errors."""
    _LOGGER.setLevel(logging.WARNING)


def log_to_stderr(program: str) -> None:
    """Send the package's log to stderr under the name `program`."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_KaldiFormatter(program))
    _LOGGER.addHandler(handler)
    set_verbosity(0)


class _KaldiFormatter(logging.Formatter):
    def __init__(self, program: str) -> None:
        super().__init__(f"({program}[kaldi-bridge-{__version__}]:%(funcName)s():%(filename)s:%(lineno)d) %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        verbose = logging.INFO - record.levelno
        label = f"VLOG[{verbose}]" if verbose > 0 else "LOG" if verbose == 0 else record.levelname
        return f"{label} {super().format(record)}"
