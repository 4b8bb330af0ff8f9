"""The errors that users see as one message, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class BridgeError(Exception):
    """Something failed, and the message says what."""


class InputError(BridgeError):
    """An option, a file or an utterance is not what was expected."""


class UnknownSettingError(InputError):
    """A sound model cannot recognise speech, since its folder does not say how, or asks for what is not built."""


class CannotStreamError(InputError):
    """A model can recognise whole recordings, but no live stream."""


class NoPathError(InputError):
    """Every path of a graph ended before the speech did."""


class UnknownOptionError(InputError):
    """A command with one of Kaldi's names was given an option that it lacks."""


class UnsupportedModelError(InputError):
    """A well-formed Kaldi model uses something that has no ONNX translation here."""


class UnsupportedGraphError(InputError):
    """A decoding graph is of an FST type that only Kaldi's decoder can search."""


class NoProductsError(InputError):
    """A lower precision was asked for, but the model has no matrix product to apply it to."""


class OutOfMemoryError(InputError):
    """The device has too little memory for a batch."""


class ReaderGoneError(InputError):
    """The process that was reading a pipe has closed it."""


class UnknownModelError(BridgeError):
    """The server is up but does not hold the model."""


class OverloadError(BridgeError):
    """A server cannot take on another stream."""


class ServerError(BridgeError):
    """The server cannot be reached, or failed."""


class DeviceLostError(ServerError):
    """A GPU has stopped working. The input is not to blame, and another device may take it."""


@contextmanager
def error_context(subject: str) -> Iterator[None]:
    """Put `subject` (a file, a key) in front of any failure's message."""
    try:
        yield
    except BridgeError as error:
        raise type(error)(f"{subject}: {error}") from None
    except OSError as error:
        kind = ReaderGoneError if isinstance(error, BrokenPipeError) else InputError
        raise kind(f"{subject}: {error.strerror or error}") from None
