"""Find the parts of a system, from what the user names and what Kaldi's folders hold."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

from bridge.ctc.graph import CtcGraph
from bridge.decode.system import System, usual_search
from bridge.errors import InputError
from bridge.importer.prepare import prepare
from bridge.kaldi.objects import open_object
from bridge.kaldi.text import read_number
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.description import Description
from bridge.model.folder import ModelFolder
from bridge.model.source import ModelSource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choices:
    """What the user said. None leaves it to the folders; an empty file name means none."""

    graph: Path
    data: Path
    decoder: str
    srcdir: Path | None = None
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


def assemble(experiment: ModelFolder, source: ModelSource, choices: Choices) -> System:
    """The model is converted here, once, so that jobs and the server find it in the cache."""
    graph = choices.graph.absolute()
    ctc = CtcGraph.read(graph)
    folders = [graph] if ctc else [experiment.folder, graph, graph.parent]
    places = [folder / "final.mdl" for folder in folders]
    if source.network.has_transition_model and not ctc:
        places = [experiment.network]
    _first([graph / "HCLG.fst"])
    transition_model = _first([choices.transition_model] if choices.transition_model else places)
    with open_object(transition_model) as reader:
        transitions = TransitionModel.read(reader)

    # For a network that is kept elsewhere, the transition model's folder still knows the graph's frame rate.
    home = replace(experiment, folder=transition_model.parent)
    factor = choices.frame_subsampling_factor or experiment.subsampling or home.subsampling
    description = _describe(source, factor, choices)
    is_nnet3 = description.origin == "nnet3"
    may_be_chain = transitions.has_loop_pdfs or (is_nnet3 and not description.priors)
    if may_be_chain and not factor and description.subsampling == 1:
        raise InputError(
            f"{experiment.network} looks like a chain model, but {experiment.folder} does not record its subsampling: "
            "give --frame-subsampling-factor, which is 3 for most"
        )
    _require_chunks(description, choices, source.name)
    counts = None if is_nnet3 else chosen_file(choices.class_frame_counts, None if ctc else experiment.counts)
    if not (is_nnet3 or ctc or counts) and choices.class_frame_counts is None:
        if description.origin == "nnet1" or (home.counts and not choices.srcdir):
            raise InputError(
                f"{experiment.folder}: expected ali_train_pdf.counts, for the priors: "
                "see --srcdir, or --class-frame-counts, which may be empty"
            )
        log.info("No priors are applied: %s has no ali_train_pdf.counts", experiment.folder)
    input_shift = read_number(path, float) if (path := choices.data / "frame_shift").exists() else 0.01
    system = System(
        experiment,
        description,
        subsampling=factor or 1,
        transform=source.transform.path if source.transform else None,
        counts=counts,
        ivectors=choices.ivectors.absolute() if choices.ivectors else None,
        forward_options=tuple(f"--{name.replace('_', '-')}={value}" for name, value in choices.chunks.items()),
        transition_model=transition_model,
        pdf_count=transitions.pdf_count,
        graph=graph,
        ctc=ctc,
        search=replace(usual_search(description, is_ctc=bool(ctc)), **choices.search),  # type: ignore[arg-type]
        decoder=choices.decoder,
        frame_shift=choices.frame_shift or description.seconds_a_frame(input_shift),
    )
    if not choices.srcdir:
        _refuse_unknown_cmvn(system, replace(system, experiment=home))
    return system


def _describe(source: ModelSource, factor: int, choices: Choices) -> Description:
    """The description, with the subsampling that the decode will have."""
    if source.origin != "nnet3" and choices.chunks:
        raise InputError(f"{source.name}: the options for chunks need an nnet3 model")
    if source.origin == "nnet3" and choices.class_frame_counts:
        raise InputError(f"{source.name}: an nnet3 model has its own priors, and takes no --class-frame-counts")
    _, description = prepare(source.for_request(factor, looped=bool(choices.chunks.get("looped"))))
    if choices.frame_subsampling_factor == 1 and description.subsampling > 1 and not description.sample_rate:
        raise InputError(f"--frame-subsampling-factor is 1, but {source.name} subsamples by {description.subsampling}")
    return description.at_subsampling(factor, source.name)


def _require_chunks(description: Description, choices: Choices, model: str) -> None:
    """No folder records the chunks that a recurrent model was trained for, and other chunks give other words."""
    if not (chunking := description.chunking) or not (chunking.sees_start or chunking.sees_end):
        return
    needs = {
        "frames_per_chunk": True,
        "extra_left_context": chunking.sees_start,
        "extra_right_context": chunking.sees_end,
    }
    if missing := [f"--{name.replace('_', '-')}" for name in needs if needs[name] and name not in choices.chunks]:
        raise InputError(
            f"{model} is recurrent, so its chunks change the result: give its recipe's {', '.join(missing)}"
        )


def _refuse_unknown_cmvn(system: System, at_home: System) -> None:
    """Only with deltas does the number of columns tell whether the features need the other folder's steps."""
    says_nothing = not system.experiment.file("cmvn_opts", "delta_opts", "online_cmvn", "online_cmvn_opts")
    if says_nothing and (at_home.cmvn is not None or at_home.online_cmvn) and not at_home.options("delta_opts"):
        raise InputError(
            f"{at_home.experiment.folder} asks for CMVN, but the model is in another folder: "
            f"say --srcdir {at_home.experiment.folder} to apply it, or --srcdir {system.experiment.folder} not to"
        )


def _first(paths: list[Path]) -> Path:
    if found := next((path for path in paths if path.exists()), None):
        return found.absolute()
    raise InputError(f"expected to find {' or '.join(map(str, paths))}")
