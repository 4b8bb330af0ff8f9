"""The public Python API; docs/python.md has examples. Only `Recognizer` imports onnx or onnxruntime."""

import importlib
from typing import TYPE_CHECKING

from bridge.client.client import Client
from bridge.client.remote_model import RemoteModel
from bridge.client.remote_recognizer import RemoteRecognizer
from bridge.errors import BridgeError
from bridge.forward.request import Options, Utterance
from bridge.kaldi.readers import RandomAccessTable, read_alignments, read_matrices, read_vectors
from bridge.kaldi.writers import open_writer
from bridge.training import Corpus, FrameBatch, SequenceBatch
from bridge.transcripts.transcript import AlignedWord, Alternative, Phone, Transcript, Word

if TYPE_CHECKING:
    from bridge.recognition.recognizer import Recognizer
    from bridge.recognition.result import Result
    from bridge.recognition.stream import Stream

__all__ = [
    "AlignedWord",
    "Alternative",
    "BridgeError",
    "Client",
    "Corpus",
    "FrameBatch",
    "Options",
    "Phone",
    "RandomAccessTable",
    "Recognizer",
    "RemoteModel",
    "RemoteRecognizer",
    "Result",
    "SequenceBatch",
    "Stream",
    "Transcript",
    "Utterance",
    "Word",
    "open_writer",
    "read_alignments",
    "read_matrices",
    "read_vectors",
]

if not TYPE_CHECKING:
    _MODULES = {"Recognizer": "recognizer", "Result": "result", "Stream": "stream"}

    def __getattr__(name: str) -> object:
        """Import recognition only when it is asked for, so that a client of a server stays light."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"bridge.recognition.{_MODULES[name]}"), name)
