"""The layouts in which models are published or trained. A folder has one, and only that layout's files are read."""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from bridge.errors import error_context
from bridge.files import refuse_stand_in

RECIPE_NETWORKS = ("final.nnet", "final.mdl", "final.raw", "final.onnx", "model.onnx")
# The files of a graph that is composed during the search.
LOOKAHEAD_FILES = ("HCLr.fst", "Gr.fst", "disambig_tid.int")
_FEATURES = (b"--feature-type", b"--mfcc-config", b"--fbank-config", b"--plp-config")


@dataclass(frozen=True)
class Layout:
    """Where a kind of folder keeps each part. Of several names, the first that exists counts."""

    networks: tuple[str, ...]
    graphs: tuple[str, ...]
    """Folders."""
    settings: tuple[str, ...] = ()
    """Options of Kaldi's online decoders."""
    spectra: tuple[str, ...] = ()
    """The config of the features, with {} for mfcc or fbank."""
    pitch: tuple[str, ...] = ()
    extractors: tuple[str, ...] = ()
    """The i-vector extractor's folder, or its config."""
    online_cmvn_stats: tuple[str, ...] = ()
    recipe: str | None = None
    """The folder with what Kaldi's training scripts leave, such as cmvn_opts; None if those files do not count."""
    subsampling: int = 0
    """What holds if no file says."""
    is_online: bool = True
    """Whether it was made for an online decoder, which runs a network from start to end without chunks."""


VOSK = Layout(
    ("am/final.mdl",),
    ("graph",),
    settings=("conf/model.conf",),
    spectra=("conf/{}.conf",),
    pitch=("conf/pitch.conf",),
    extractors=("ivector",),
    online_cmvn_stats=("am/global_cmvn.stats",),
)
VOSK_FLAT = Layout(
    ("final.mdl",),
    ("",),
    spectra=("{}.conf",),
    pitch=("pitch.conf",),
    extractors=("ivector",),
    online_cmvn_stats=("global_cmvn.stats",),
    subsampling=3,
)
# As prepare_online_decoding.sh leaves it. Its config names the other files.
ONLINE = Layout(("final.mdl",), ("", "graph"), settings=("conf/online.conf",))
ZAMIA = Layout(
    ("model/final.mdl",),
    ("model/graph",),
    spectra=("conf/{}_hires.conf", "conf/{}-hires.conf", "conf/{}.conf"),
    extractors=("ivectors_test_hires/conf/ivector_extractor.conf", "extractor", "model/extractor"),
    recipe="model",
    subsampling=3,
)
EXPERIMENT = Layout(
    RECIPE_NETWORKS,
    ("", "graph"),
    settings=("conf/model.conf", "conf/online.conf"),
    spectra=("{}_hires.conf", "conf/{}_hires.conf", "{}.conf", "conf/{}.conf"),
    pitch=("pitch.conf", "conf/pitch.conf"),
    extractors=("ivector", "ivector_extractor"),
    recipe="",
    is_online=False,
)


def layout_of(folder: Path) -> Layout:
    """A folder's layout. Vosk's two are told as Vosk tells them, whatever else the folder holds."""

    def has(*names: str) -> bool:
        return any((folder / name).exists() for name in names)

    if has("am/final.mdl") and (has("conf/model.conf") or not has(*RECIPE_NETWORKS)):
        return VOSK
    if has("model/final.mdl") and has("extractor/final.ie", "model/extractor/final.ie"):
        return ZAMIA
    if not (has("final.mdl") and holds_network(folder / "final.mdl")):
        return EXPERIMENT
    # mkgraph.sh may have written its graph into an experiment's own folder.
    is_trained_here = has("cmvn_opts") and has("phones", "num_pdfs") and not has("ivector/final.ie")
    if has("HCLG.fst", LOOKAHEAD_FILES[0]) and has("mfcc.conf", "fbank.conf") and not is_trained_here:
        return VOSK_FLAT
    if has("conf/online.conf") and any(option in (folder / "conf/online.conf").read_bytes() for option in _FEATURES):
        return ONLINE
    return (
        VOSK_FLAT if has("HCLG.fst", LOOKAHEAD_FILES[0]) and has("ivector/final.ie") and not has("conf") else EXPERIMENT
    )


def holds_network(path: Path) -> bool:
    """Whether a final.mdl holds an nnet3 network, and not just a transition model or GMMs."""
    with error_context(str(path)), path.open("rb") as file:
        refuse_stand_in(file)
        return path.stat().st_size > 0 and mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(b"<Nnet3>") >= 0


def holds_mixtures(file: IO[bytes]) -> bool:
    """Whether Gaussian mixtures follow the transition model in an open .mdl file."""
    if not file.seek(0, os.SEEK_END):
        return False
    with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        end = content.find(b"</TransitionModel>")
        return end > 0 and b"<DIMENSION>" in content[end : end + 40]
