"""Kaldi's command-line syntax, parsed into a dataclass whose fields are made by `option`."""

import dataclasses
import fnmatch
import math
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from bridge.errors import InputError, UnknownOptionError, error_context
from bridge.kaldi.log import set_verbosity
from bridge.kaldi.text import read_lines

T = TypeVar("T")

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def option(default: T, doc: str, *, ours: bool = False) -> T:
    """Declare an option of its default's type; None means a string. `ours` marks one that Kaldi lacks."""
    return dataclasses.field(default=default, metadata={"doc": doc, "ours": ours})


@dataclasses.dataclass
class StandardOptions:
    """The options that every Kaldi program has."""

    # Options of Kaldi's that steer only its own computation: they are accepted and have no effect.
    IGNORED: ClassVar[tuple[str, ...]] = ()

    config: str = option("", "Configuration file to read (this option may be repeated)")
    help: bool = option(False, "Print out usage message")
    print_args: bool = option(True, "Print the command line arguments (to stderr)")
    verbose: int = option(0, "Verbose level (higher->more logging)")


OptionsT = TypeVar("OptionsT", bound=StandardOptions)


def parse_command_line(
    cls: type[OptionsT], usage: str, argv: Sequence[str], arity: range
) -> tuple[OptionsT, list[str]]:
    """Parse `argv` (program name first) and act on the standard options, as a Kaldi program does."""
    options, positionals = parse_arguments(cls, argv[1:])
    if options.help:
        print(_usage(cls, usage), file=sys.stderr)
        raise SystemExit(0)
    if options.print_args:
        print(shlex.join(argv), file=sys.stderr, flush=True)
    if len(positionals) not in arity:
        print(_usage(cls, usage), file=sys.stderr)
        expected = " to ".join(map(str, sorted({arity[0], arity[-1]})))
        raise InputError(f"expected {expected} arguments after the options, got {len(positionals)}")
    set_verbosity(options.verbose)
    return options, positionals


def parse_arguments(cls: type[OptionsT], arguments: Sequence[str]) -> tuple[OptionsT, list[str]]:
    """The options, with config files read first so that the command line beats them, and the rest."""
    count = next((i for i, word in enumerate(arguments) if word == "--" or not word.startswith("--")), len(arguments))
    positionals = list(arguments[count:])
    if "--" in positionals:
        positionals.remove("--")
    given = [_parse_option(cls, word) for word in arguments[:count]]
    configured = [pair for name, path in given if name == "config" for pair in _read_config(cls, path)]
    return cls(**{name: value for name, value in configured + given if name}), positionals


def read_config(cls: type[OptionsT], path: Path) -> OptionsT:
    """The options in a config file."""
    return parse_arguments(cls, [f"--config={path}"])[0]


def without_our_options(cls: type[OptionsT], arguments: Sequence[str]) -> list[str]:
    """`arguments` without the options that Kaldi's program lacks."""
    ours = {field.name for field in dataclasses.fields(cls) if field.metadata["ours"]}
    return [word for word in arguments if not word.startswith("--") or field_name(word) not in ours]


def flag_of(name: str) -> str:
    """How the option for a field is spelled."""
    return f"--{name.replace('_', '-')}"


def to_arguments(options: Mapping[str, object]) -> list[str]:
    """A command line's words for options given by field name. None is an empty value."""
    words = {True: "true", False: "false", None: ""}
    texts = {name: words[value] if isinstance(value, bool | None) else value for name, value in options.items()}
    return [f"{flag_of(name)}={text}" for name, text in texts.items()]


def field_name(word: str) -> str:
    """The field that an option such as `--max-active=7000` sets."""
    return word[2:].partition("=")[0].lower().replace("-", "_")


def config_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The numbered lines of a config file, without `#` comments."""
    for number, line in read_lines(path):
        if line := line.partition("#")[0].strip():
            yield number, line


def config_words(path: Path) -> list[str]:
    """The options in a file such as cmvn_opts, which may have several on a line."""
    words = [word for _, line in config_lines(path) for word in line.split()]
    for word in words:
        if not word.startswith("--"):
            raise InputError(f"{path}: expected options such as --name=value, found {word!r}")
    return words


def _read_config(cls: type[OptionsT], path: str) -> Iterator[tuple[str, Any]]:
    for number, line in config_lines(Path(path)):
        with error_context(f"{path}: line {number}"):
            if not line.startswith("--"):
                raise InputError(f"expected --name=value, found {line!r}")
            yield _parse_option(cls, line)


def _parse_option(cls: type[OptionsT], word: str) -> tuple[str, Any]:
    name, (_, equals, value) = field_name(word), word.partition("=")
    if any(fnmatch.fnmatch(name.replace("_", "-"), pattern) for pattern in cls.IGNORED):
        return "", None
    default = next((field.default for field in dataclasses.fields(cls) if field.name == name), ...)
    if default is ...:
        raise UnknownOptionError(f"Invalid option {word}: --help lists the options")
    if isinstance(default, bool) and not equals:
        return name, True
    if not equals:
        raise InputError(f"Invalid option {word}: expected {word}=VALUE")
    _, expected, convert = _TYPES[type(default)]
    try:
        return name, convert(value.strip())
    except (KeyError, ValueError):
        raise InputError(f"Invalid option {word}: expected {expected}") from None


def _number(text: str) -> float:
    if math.isnan(value := float(text)):
        raise ValueError(text)
    return value


_TYPES: dict[type, tuple[str, str, Callable[[str], Any]]] = {
    bool: ("bool", "true or false", lambda text: _BOOLEANS[text.lower()]),
    int: ("int", "an integer", int),
    float: ("float", "a number", _number),
    str: ("string", "a string", str),
    type(None): ("string", "a string", str),
}


def _usage(cls: type[OptionsT], usage: str) -> str:
    def describe(field: dataclasses.Field[Any]) -> str:
        kind = _TYPES[type(field.default)][0]
        default = f'"{field.default or ""}"' if kind == "string" else str(field.default).lower()
        name = field.name.replace("_", "-")
        return f"  --{name:<25} : {field.metadata['doc']} ({kind}, default = {default})"

    standard = dataclasses.fields(StandardOptions)
    own = sorted(set(dataclasses.fields(cls)) - set(standard), key=lambda field: field.name)
    return "\n".join(
        ["", usage, "Options:", *map(describe, own), "", "Standard options:", *map(describe, standard), ""]
    )
