"""The one list of the files that a system is made from, by which a change to it is noticed."""

import contextlib
import os
from pathlib import Path

from bridge.errors import BridgeError
from bridge.features.front_end import extractor_files, find_extractor, find_front_end
from bridge.kaldi.options import config_words
from bridge.model.folder import ModelFolder, files_in
from bridge.system.discovery import DecodeOverrides


def system_files(folder: ModelFolder, overrides: DecodeOverrides) -> list[Path]:
    """Every file that loading a system now could read, apart from an ONNX model's data files.

    Nothing is loaded, and a part that is missing or broken is passed over: loading reports that.
    """
    paths = folder.decoding_parts
    named = [overrides.transition_model, overrides.feature_transform, overrides.class_frame_counts]
    for name in filter(None, [overrides.graph, *named, overrides.features.ivector_extractor]):
        paths += files_in(Path(name)) if os.path.isdir(name) else [Path(name)]
    if graph := overrides.graph or folder.graph:
        paths.append(graph.absolute().parent / "final.mdl")  # where an exported model's transition model may be
    with contextlib.suppress(BridgeError):
        paths += find_front_end(folder, overrides.features, None).files
    with contextlib.suppress(BridgeError):
        paths += extractor_files(extractor) if (extractor := find_extractor(folder, overrides.features)) else []
    with contextlib.suppress(BridgeError):
        words, stats = folder.online_cmvn or ([], folder.network)
        options = filter(None, map(folder.recipe_file, ("cmvn_opts", "online_cmvn_opts", "delta_opts", "splice_opts")))
        words = [*words, *(word for path in options for word in config_words(path))]
        paths += [stats, *(Path(word.removeprefix("--config=")) for word in words if word.startswith("--config="))]
    return sorted({path.absolute() for path in paths if os.path.isfile(path)})
