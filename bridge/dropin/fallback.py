"""Become Kaldi's own program of the same name, so that the `env` line breaks no recipe."""

import dataclasses
import logging
import os
import signal
from collections.abc import Iterable, Sequence
from typing import NoReturn

from bridge.errors import UnknownOptionError
from bridge.kaldi.options import OptionsT, StandardOptions, flag_of, parse_command_line, without_our_options
from bridge.kaldi.programs import find_program
from bridge.kaldi.streams import real_stdout
from bridge.model.input_file import InputFile

log = logging.getLogger(__name__)

IS_STANDING_IN = bool(os.environ.pop("KALDI_BRIDGE_SHIM", ""))
"""Whether this process was started under Kaldi's program name, by way of `env`."""

# Our options that Kaldi's program can do without, since they change where the work is done and not what comes of it.
_DISPENSABLE = (
    *("server", "server_wait", "shared_memory", "tls_ca", "token_file", "insecure"),
    *("threads", "batch_frames", "profile", "search"),
)
_AS_IN_KALDI = {"precision": "float32", "use_gpu": "optional"}


def hand_over(argv: Sequence[str], options: StandardOptions, files: Iterable[InputFile], reason: Exception) -> NoReturn:
    """Run Kaldi's program in place of this one.

    `files` have been opened already, and may have been pipes. If Kaldi cannot do what was asked, raise `reason`.
    """
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        is_needed = value not in (field.default, _AS_IN_KALDI.get(field.name)) and field.name not in _DISPENSABLE
        if field.metadata["ours"] and is_needed:
            raise type(reason)(f"{reason}; and Kaldi's {argv[0]} has no {flag_of(field.name)}")
    arguments = without_our_options(type(options), argv[1:])
    for file in files:
        arguments = [_replaced(word, file.name, file.share()) for word in arguments]
    _become_kaldi([argv[0], *arguments], reason)


def parse_or_hand_over(
    cls: type[OptionsT], usage: str, argv: Sequence[str], arity: range
) -> tuple[OptionsT, list[str]]:
    """Parse a command line. Under `env`, one with an option that we lack goes to Kaldi, whose version may have it."""
    try:
        return parse_command_line(cls, usage, argv, arity)
    except UnknownOptionError as error:
        if not IS_STANDING_IN:
            raise
        _become_kaldi(argv, error)


def _become_kaldi(argv: Sequence[str], reason: Exception) -> NoReturn:
    if not (program := find_program(argv[0])):
        raise reason
    log.warning("Handing over to %s: %s", program, reason)
    os.dup2(real_stdout(), 1)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, list(argv))


def _replaced(word: str, old: str, new: str) -> str:
    name, equals, value = word.partition("=")
    if word.startswith("--") and value.strip() == old:
        return name + equals + new
    return new if word == old else word
