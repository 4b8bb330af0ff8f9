"""Find the parts of a system, from what the user names and what Kaldi's folders hold."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

from bridge.ctc.graph import CtcGraph
from bridge.decode.system import System, usual_search
from bridge.errors import InputError
from bridge.importer.prepare import prepare
from bridge.kaldi.text import read_number
from bridge.model.description import Description
from bridge.model.experiment import Experiment
from bridge.model.source import ModelSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choices:
    """What the user said. None leaves it to the folders; an empty file name means none."""

    graph: Path
    data: Path
    decoder: str
    ivectors: Path | None = None
    transition_model: Path | None = None
    class_frame_counts: str | None = None
    frame_shift: float | None = None
    frame_subsampling_factor: int | None = None
    search: dict[str, float] = field(default_factory=dict)
    chunks: dict[str, int] = field(default_factory=dict)


def chosen_file(choice: str | None, default: Path | None) -> Path | None:
    """Resolve a file name of `Choices`."""
    if choice is None:
        return default
    return Path(choice).absolute() if choice else None


def assemble(experiment: Experiment, source: ModelSource, choices: Choices) -> System:
    """The model is converted here, once, so that jobs and the server find it in the cache."""
    graph = choices.graph.absolute()
    ctc = CtcGraph.read(graph)
    folders = [graph] if ctc else [experiment.folder, graph, graph.parent]
    places = [folder / "final.mdl" for folder in folders]
    if source.network.has_transition_model and not ctc:
        places = [experiment.network]
    _first([graph / "HCLG.fst"])
    transition_model = _first([choices.transition_model] if choices.transition_model else places)

    # For a network that is kept elsewhere, the transition model's folder still knows the graph's frame rate.
    home = replace(experiment, folder=transition_model.parent)
    description = _describe(
        source, choices.frame_subsampling_factor or experiment.subsampling or home.subsampling, choices
    )
    if (unused := home.file("cmvn_opts", "delta_opts")) and not experiment.file("cmvn_opts", "delta_opts"):
        log.warning("%s is not applied, since the model is in another folder; see --srcdir", unused)
    is_nnet3 = description.origin == "nnet3"
    counts = None if is_nnet3 else chosen_file(choices.class_frame_counts, None if ctc else experiment.counts)
    if description.origin == "nnet1" and not counts and choices.class_frame_counts is None:
        raise InputError(f"{experiment.folder}: expected ali_train_pdf.counts, for the priors (see --srcdir)")
    if not is_nnet3 and not counts and not ctc:
        log.info("No priors are applied: %s has no ali_train_pdf.counts", experiment.folder)
    if description.chunking and description.chunking.sees_start and not choices.chunks:
        log.warning("The model is recurrent: give the --frames-per-chunk and extra context of its recipe")
    input_shift = read_number(path, float) if (path := choices.data / "frame_shift").exists() else 0.01
    return System(
        experiment,
        description,
        transform=source.transform.path if source.transform else None,
        counts=counts,
        ivectors=choices.ivectors.absolute() if choices.ivectors else None,
        forward_options=tuple(f"--{name.replace('_', '-')}={value}" for name, value in choices.chunks.items()),
        transition_model=transition_model,
        graph=graph,
        ctc=ctc,
        search=replace(usual_search(description, is_ctc=bool(ctc)), **choices.search),  # type: ignore[arg-type]
        decoder=choices.decoder,
        frame_shift=choices.frame_shift or description.seconds_a_frame(input_shift),
    )


def _describe(source: ModelSource, factor: int, choices: Choices) -> Description:
    """The description, with the subsampling that the decode will have."""
    if source.origin != "nnet3":
        if choices.chunks or choices.frame_subsampling_factor:
            raise InputError(f"{source.name}: the options for chunks and subsampling need an nnet3 model")
        return prepare(source)[1]
    if choices.class_frame_counts:
        raise InputError(f"{source.name}: an nnet3 model has its own priors, and takes no --class-frame-counts")
    _, description = prepare(source.for_request(factor, looped=bool(choices.chunks.get("looped"))))
    return replace(description, subsampling=max(factor, description.subsampling))


def _first(paths: list[Path]) -> Path:
    if found := next((path for path in paths if path.exists()), None):
        return found.absolute()
    raise InputError(f"expected to find {' or '.join(map(str, paths))}")
