"""Find what a decode is made of, from what the user names and what Kaldi's folders hold."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path

from bridge.ctc.graph import CtcGraph
from bridge.errors import InputError, UnknownSettingError
from bridge.features.front_end import FeatureOverrides
from bridge.importer.prepare import prepare
from bridge.kaldi.objects import open_object
from bridge.kaldi.options import flag_of
from bridge.kaldi.transition_model import TransitionModel
from bridge.model.description import Description
from bridge.model.folder import ModelFolder, is_lookahead_only
from bridge.model.layout import LOOKAHEAD_FILES
from bridge.model.source import ModelSource
from bridge.search.options import choose_search
from bridge.system.checks import check_outputs
from bridge.system.setup import DecodeSetup, ModelSetup, default_beams

log = logging.getLogger(__name__)

_ONE_CHUNK = {"frames_per_chunk": 1 << 30, "extra_left_context": 0, "extra_right_context": 0}


@dataclass(frozen=True)
class DecodeOverrides:
    """What the user says of a decode. None leaves it to the folders; an empty file name means none."""

    graph: Path | None = None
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
    features: FeatureOverrides = field(default_factory=FeatureOverrides)
    trust_tokens: bool = False
    is_recipe_decode: bool = False
    """Whether it is to work as Kaldi's decode scripts do. A recurrent model then needs its recipe's chunks."""


def chosen_file(choice: str | None, default: Path | None) -> Path | None:
    """The file that an override names, or `default` if there is no override."""
    if choice is None:
        return default
    return Path(choice).absolute() if choice else None


def find_setup(model_folder: ModelFolder, source: ModelSource, overrides: DecodeOverrides) -> DecodeSetup:
    """Find the model's parts, its graph and its beams, and refuse what cannot be known.

    The model is converted here, once, so that jobs and the server find it in the cache.
    """
    graph = _find_graph(model_folder, overrides.graph)
    ctc = CtcGraph.read(graph)
    folders = [graph] if ctc else [model_folder.path, graph, graph.parent]
    places = [folder / "final.mdl" for folder in folders]
    if source.network.has_transition_model and not ctc:
        places = [model_folder.network]
    transition_model = _first([overrides.transition_model] if overrides.transition_model else places)
    with open_object(transition_model) as reader:
        transitions = TransitionModel.read(reader)

    # For a network that is kept elsewhere, the transition model's folder still knows the graph's frame rate.
    home = replace(model_folder, path=ModelFolder.find(transition_model).path)
    factor = overrides.frame_subsampling_factor or model_folder.subsampling or home.subsampling
    description = _describe(source, factor, overrides)
    is_nnet3 = description.origin == "nnet3"
    may_be_chain = transitions.has_loop_pdfs or (is_nnet3 and not description.priors)
    if may_be_chain and not factor and description.subsampling == 1:
        raise UnknownSettingError(
            f"{model_folder.network} looks like a chain model, but {model_folder.path} records no subsampling, "
            "in frame_subsampling_factor or conf/model.conf: give --frame-subsampling-factor, which is 3 for most"
        )
    if description.origin == "gmm" and model_folder.network.name == "final.mdl" and model_folder.file("final.alimdl"):
        raise UnknownSettingError(
            f"{model_folder.network} needs each speaker's fMLLR transform: run steps/decode_fmllr.sh under the env "
            "line, or name final.alimdl, which needs none"
        )
    needs_no_counts = is_nnet3 or description.origin == "gmm"
    counts = (
        None if needs_no_counts else chosen_file(overrides.class_frame_counts, None if ctc else model_folder.counts)
    )
    if not (needs_no_counts or ctc or counts) and overrides.class_frame_counts is None:
        if description.origin == "nnet1" or (home.counts and not overrides.srcdir):
            raise UnknownSettingError(
                f"{model_folder.path}: expected ali_train_pdf.counts, for the priors: "
                "see --srcdir, or --class-frame-counts, which may be empty"
            )
        log.info("No priors are applied: %s has no ali_train_pdf.counts", model_folder.path)
    is_own_graph = model_folder.graph is not None and graph.samefile(model_folder.graph)
    beams = default_beams(model_folder, description, is_ctc=bool(ctc))
    setup = DecodeSetup(
        **vars(replace(_model_setup(model_folder, source, overrides, description, factor), counts=counts)),
        transition_model=transition_model,
        transitions=transitions,
        graph=graph,
        ctc=ctc,
        beams=replace(beams, **overrides.beams),  # type: ignore[arg-type]
        search=choose_search(overrides.search),
        rescoring=model_folder.rescoring if is_own_graph else None,
        trust_tokens=overrides.trust_tokens,
    )
    if not overrides.srcdir:
        _refuse_unknown_cmvn(setup, replace(setup, model_folder=home))
    check_outputs(setup)
    return setup


def find_model_setup(model_folder: ModelFolder, source: ModelSource, overrides: DecodeOverrides) -> ModelSetup:
    """Like `find_setup`, for a model that is decoded without a graph."""
    factor = overrides.frame_subsampling_factor or model_folder.subsampling
    return _model_setup(model_folder, source, overrides, _describe(source, factor, overrides), factor)


def _find_graph(model_folder: ModelFolder, given: Path | None) -> Path:
    if not (graph := given or model_folder.graph):
        raise InputError(f"{model_folder.path} has no HCLG.fst or graph/HCLG.fst: name a graph's folder with --graph")
    for name in LOOKAHEAD_FILES if is_lookahead_only(graph) else ["HCLG.fst"]:
        _first([graph / name])
    return graph.absolute()


def _model_setup(
    model_folder: ModelFolder, source: ModelSource, overrides: DecodeOverrides, description: Description, factor: int
) -> ModelSetup:
    return ModelSetup(
        model_folder,
        description,
        subsampling=factor or 1,
        transform=source.transform.path if source.transform else None,
        counts=None,
        ivectors=overrides.ivectors.absolute() if overrides.ivectors else None,
        chunks=_chunks(description, overrides, model_folder),
        features=overrides.features,
        frame_shift=overrides.frame_shift or 0.0,
    )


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


def _chunks(description: Description, overrides: DecodeOverrides, model_folder: ModelFolder) -> dict[str, int]:
    """The options for chunks. A recurrent model is refused without them, unless it may run from start to end.

    No folder records the chunks that a recurrent model was trained for, and other chunks give other words.
    """
    if not (chunking := description.chunking) or not (chunking.sees_start or chunking.sees_end):
        return overrides.chunks
    runs_through = not overrides.is_recipe_decode or (model_folder.is_online and not chunking.sees_end)
    if runs_through and "frames_per_chunk" not in overrides.chunks:
        return _ONE_CHUNK | overrides.chunks
    needs = {
        "frames_per_chunk": True,
        "extra_left_context": chunking.sees_start,
        "extra_right_context": chunking.sees_end,
    }
    if missing := [flag_of(name) for name in needs if needs[name] and name not in overrides.chunks]:
        raise UnknownSettingError(
            f"{model_folder.network} is recurrent, so its chunks change the result: "
            f"give its recipe's {', '.join(missing)}"
        )
    return overrides.chunks


def _refuse_unknown_cmvn(setup: DecodeSetup, at_home: DecodeSetup) -> None:
    """Refuse a model whose own folder is silent on CMVN, if its transition model's asks for it.

    Only with deltas does the number of columns tell whether the features need the other folder's steps.
    """
    says_nothing = not setup.model_folder.recipe_file("cmvn_opts", "delta_opts", "online_cmvn", "online_cmvn_opts")
    if (
        says_nothing
        and not setup.online_cmvn
        and (at_home.cmvn is not None or at_home.online_cmvn)
        and at_home.deltas is None
    ):
        raise UnknownSettingError(
            f"{at_home.model_folder.path} asks for CMVN, but the model is in another folder: "
            f"say --srcdir {at_home.model_folder.path} to apply it, or --srcdir {setup.model_folder.path} not to"
        )


def _first(paths: list[Path]) -> Path:
    if found := next((path for path in paths if path.exists()), None):
        return found.absolute()
    raise InputError(f"expected to find {' or '.join(map(str, paths))}")
