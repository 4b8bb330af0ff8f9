"""What the commands with Kaldi's names read, and so must not write."""

import os
from collections.abc import Sequence
from pathlib import Path

from bridge.kaldi.options import StandardOptions
from bridge.model.folder import ModelFolder
from bridge.overwrites import OutputGuard, require_table

_FILE_OPTIONS = (
    *("config", "feature_transform", "class_frame_counts", "transition_model", "word_symbol_table"),
    *("ivectors", "online_ivectors", "utt2spk", "segments", "tls_ca", "token_file"),
)
_BESIDE_A_GRAPH = ("words.txt", "phones.txt", "word_boundary.int", "phones/word_boundary.int", "final.mdl")


def guard_inputs(
    outputs: Sequence[str], model: str, rspecifier: str, args: StandardOptions, *graph: str
) -> OutputGuard:
    """Refuse `outputs` that would overwrite a command's model, features, graph, or any file that an option names."""
    require_table(rspecifier)
    options = {name: value for name, value in vars(args).items() if isinstance(value, str)}
    guard = OutputGuard(*outputs, options.pop("greedy_path", None))
    guard.protect(model, rspecifier, *graph, *(options.get(name) for name in _FILE_OPTIONS))
    if os.path.isfile(model):
        guard.protect(*ModelFolder.find(Path(model)).parts)
    for file in filter(os.path.isfile, graph):
        guard.protect(*(Path(file).parent / name for name in _BESIDE_A_GRAPH))
    return guard
