"""Compare an imported model with Kaldi's own program."""

from pathlib import Path

import numpy as np

from bridge.engine.engine import Engine, EngineResources
from bridge.engine.local_model import LocalModel
from bridge.errors import InputError
from bridge.files import scratch_folder
from bridge.forward.request import Options, Utterance
from bridge.kaldi import programs
from bridge.kaldi.readers import read_matrices
from bridge.kaldi.writers import open_writer
from bridge.model.source import ModelSource, open_source

TOLERANCE = 1e-3
_LENGTHS = (1, 37, 500)


def largest_difference(source: ModelSource, imported: bytes) -> float:
    """The largest difference between Kaldi on `source` and the `imported` file, on random inputs; relative above 1."""
    if source.network.format == "onnx" or source.options.splice or source.options.shift:
        raise InputError("--verify needs a Kaldi model, with no --splice or --global-cmvn")
    programs.use_kaldi()
    with scratch_folder() as folder:
        (folder / "model.onnx").write_bytes(imported)
        with open_source(folder / "model.onnx") as result, Engine(EngineResources()) as engine:
            model = LocalModel(engine, result)
            utterances = _write_inputs(model, folder)
            ours = dict(model.forward(utterances, Options()))
        programs.run([*_kaldi_command(source, folder, utterances[0]), f"ark:{folder}/feats", f"ark:{folder}/out"])
        theirs = dict(read_matrices(f"ark:{folder}/out"))
    if any(key not in theirs or theirs[key].shape != ours[key].shape for key in ours):
        return np.inf
    return max(float((np.abs(ours[key] - y) / np.maximum(np.abs(y), 1)).max()) for key, y in theirs.items())


def _write_inputs(model: LocalModel, folder: Path) -> list[Utterance]:
    rng, description = np.random.default_rng(0), model.description
    ivector_dim = description.ivector_dim
    utterances = []
    with open_writer(f"ark:{folder}/feats") as write, open_writer(f"ark:{folder}/ivectors") as write_ivector:
        for frames in _LENGTHS:
            features = rng.standard_normal((frames, description.input_dim), np.float32)
            ivectors = rng.standard_normal((1, ivector_dim), np.float32)
            write(str(frames), features)
            write_ivector(str(frames), ivectors[0])
            utterances.append(Utterance(str(frames), features, ivectors if ivector_dim else None))
    return utterances


def _kaldi_command(source: ModelSource, folder: Path, sample: Utterance) -> list[str]:
    network, options = source.network.share(), source.options
    if source.network.format == "gmm":
        return [programs.require("gmm-compute-likes"), network]
    if source.network.format == "nnet1":
        transform = source.transform.share() if source.transform else ""
        return [programs.require("nnet-forward"), f"--feature-transform={transform}", network]
    if options.output not in ("", "output"):
        edits = f"remove-output-nodes name=output; rename-node old-name={options.output} new-name=output"
        network = programs.pipeline(["nnet3-copy", f"--edits={edits}", network, "-"]) + " |"
    return [
        *(programs.require("nnet3-compute"), "--use-gpu=no"),
        f"--frame-subsampling-factor={options.subsampling or 1}",
        f"--ivectors={'' if sample.ivectors is None else f'ark:{folder}/ivectors'}",
        network,
    ]
