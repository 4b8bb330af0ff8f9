"""Find what a decode is made of, from what the user names and what Kaldi's folders hold."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

from bridge.ctc.graph import CtcGraph
from bridge.decode.setup import DecodeSetup, default_beams
from bridge.errors import InputError
from bridge.importer.prepare import prepare
from bridge.kaldi.objects import open_object
from bridge.kaldi.options import flag_of
from bridge.kaldi.text import read_number
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.description import Description
from bridge.model.folder import ModelFolder
from bridge.model.source import ModelSource
from bridge.search.options import choose_search

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DecodeOverrides:
    """What the user says of a decode. None leaves it to the folders; an empty file name means none."""

    graph: Path
    data: Path
    search: str | None = None
    srcdir: Path | None = None
    ivectors: Path | None = None
    transition_model: Path | None = None
    feature_transform: str | None = None
    class_frame_counts: str | None = None
    frame_shift: float | None = None
    frame_subsampling_factor: int | None = None
    beams: dict[str, float] = field(default_factory=dict)
    chunks: dict[str, int] = field(default_factory=dict)


def find_model_folder(model: Path, srcdir: Path | None) -> ModelFolder:
    """The network that `model` names, with `srcdir` in place of the folder that it is in."""
    found = ModelFolder.find(model.absolute())
    if srcdir and not srcdir.is_dir():
        raise InputError(f"{srcdir}: no such folder")
    return replace(found, path=srcdir.absolute()) if srcdir else found


def chosen_file(choice: str | None, default: Path | None) -> Path | None:
    """The file that an override names, or `default` if there is no override."""
    if choice is None:
        return default
    return Path(choice).absolute() if choice else None


def find_setup(model_folder: ModelFolder, source: ModelSource, overrides: DecodeOverrides) -> DecodeSetup:
    """Find the model's parts, its graph and its beams, and refuse what cannot be known.

    The model is converted here, once, so that jobs and the server find it in the cache.
    """
    graph = overrides.graph.absolute()
    ctc = CtcGraph.read(graph)
    folders = [graph] if ctc else [model_folder.path, graph, graph.parent]
    places = [folder / "final.mdl" for folder in folders]
    if source.network.has_transition_model and not ctc:
        places = [model_folder.network]
    _first([graph / "HCLG.fst"])
    transition_model = _first([overrides.transition_model] if overrides.transition_model else places)
    with open_object(transition_model) as reader:
        transitions = TransitionModel.read(reader)

    # For a network that is kept elsewhere, the transition model's folder still knows the graph's frame rate.
    home = replace(model_folder, path=transition_model.parent)
    factor = overrides.frame_subsampling_factor or model_folder.subsampling or home.subsampling
    description = _describe(source, factor, overrides)
    is_nnet3 = description.origin == "nnet3"
    may_be_chain = transitions.has_loop_pdfs or (is_nnet3 and not description.priors)
    if may_be_chain and not factor and description.subsampling == 1:
        raise InputError(
            f"{model_folder.network} looks like a chain model, but {model_folder.path} records no subsampling: "
            "give --frame-subsampling-factor, which is 3 for most"
        )
    _require_chunks(description, overrides, source.name)
    counts = None if is_nnet3 else chosen_file(overrides.class_frame_counts, None if ctc else model_folder.counts)
    if not (is_nnet3 or ctc or counts) and overrides.class_frame_counts is None:
        if description.origin == "nnet1" or (home.counts and not overrides.srcdir):
            raise InputError(
                f"{model_folder.path}: expected ali_train_pdf.counts, for the priors: "
                "see --srcdir, or --class-frame-counts, which may be empty"
            )
        log.info("No priors are applied: %s has no ali_train_pdf.counts", model_folder.path)
    input_shift = read_number(path, float) if (path := overrides.data / "frame_shift").exists() else 0.01
    setup = DecodeSetup(
        model_folder,
        description,
        subsampling=factor or 1,
        transform=source.transform.path if source.transform else None,
        counts=counts,
        ivectors=overrides.ivectors.absolute() if overrides.ivectors else None,
        chunks=overrides.chunks,
        transition_model=transition_model,
        pdf_count=transitions.pdf_count,
        graph=graph,
        ctc=ctc,
        beams=replace(default_beams(description, is_ctc=bool(ctc)), **overrides.beams),  # type: ignore[arg-type]
        search=choose_search(overrides.search),
        frame_shift=overrides.frame_shift or description.seconds_a_frame(input_shift),
    )
    if not overrides.srcdir:
        _refuse_unknown_cmvn(setup, replace(setup, model_folder=home))
    return setup


def _describe(source: ModelSource, factor: int, overrides: DecodeOverrides) -> Description:
    """The description, with the subsampling that the decode will have."""
    if source.origin != "nnet3" and overrides.chunks:
        raise InputError(f"{source.name}: the options for chunks need an nnet3 model")
    if source.origin == "nnet3" and overrides.class_frame_counts:
        raise InputError(f"{source.name}: an nnet3 model has its own priors, and takes no --class-frame-counts")
    _, description = prepare(source.for_request(factor, looped=bool(overrides.chunks.get("looped"))))
    if overrides.frame_subsampling_factor == 1 and description.subsampling > 1 and not description.sample_rate:
        raise InputError(f"--frame-subsampling-factor is 1, but {source.name} subsamples by {description.subsampling}")
    return description.at_subsampling(factor, source.name)


def _require_chunks(description: Description, overrides: DecodeOverrides, model: str) -> None:
    """Refuse a recurrent model whose chunks were not given.

    No folder records the chunks that a recurrent model was trained for, and other chunks give other words.
    """
    if not (chunking := description.chunking) or not (chunking.sees_start or chunking.sees_end):
        return
    needs = {
        "frames_per_chunk": True,
        "extra_left_context": chunking.sees_start,
        "extra_right_context": chunking.sees_end,
    }
    if missing := [flag_of(name) for name in needs if needs[name] and name not in overrides.chunks]:
        raise InputError(
            f"{model} is recurrent, so its chunks change the result: give its recipe's {', '.join(missing)}"
        )


def _refuse_unknown_cmvn(setup: DecodeSetup, at_home: DecodeSetup) -> None:
    """Refuse a model whose own folder is silent on CMVN, if its transition model's asks for it.

    Only with deltas does the number of columns tell whether the features need the other folder's steps.
    """
    says_nothing = not setup.model_folder.file("cmvn_opts", "delta_opts", "online_cmvn", "online_cmvn_opts")
    if says_nothing and (at_home.cmvn is not None or at_home.online_cmvn) and not at_home.options("delta_opts"):
        raise InputError(
            f"{at_home.model_folder.path} asks for CMVN, but the model is in another folder: "
            f"say --srcdir {at_home.model_folder.path} to apply it, or --srcdir {setup.model_folder.path} not to"
        )


def _first(paths: list[Path]) -> Path:
    if found := next((path for path in paths if path.exists()), None):
        return found.absolute()
    raise InputError(f"expected to find {' or '.join(map(str, paths))}")
