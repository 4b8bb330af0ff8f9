"""`kaldi-bridge info`."""

from contextlib import ExitStack
from pathlib import Path

from bridge.cli.arguments import make_parser
from bridge.errors import InputError, error_context
from bridge.importer.prepare import prepare
from bridge.model.description import Description
from bridge.model.folder import ModelFiles
from bridge.model.source import open_source
from bridge.transcripts.vocabulary import read_terms

_LAYOUTS = {"BTD": "batch-major", "TBD": "time-major", "BDT": "feature-major", "DT": "feature-major"}
_BATCHING = {
    "padded": "any lengths together; padding cannot change a result",
    "equal": "equal lengths only; padding would change a result",
    "alone": "one utterance at a time; it has no batch axis, or neighbours would change a result",
}
_SCALES = {"unit": "from -1 to 1", "standard": "zero mean and unit variance", "int16": "16-bit range"}


def run(argv: list[str]) -> None:
    parser = make_parser("info", "kaldi-bridge info model.onnx")
    parser.add_argument("model", metavar="MODEL", help="a Kaldi or ONNX model, or an experiment folder")
    parser.add_argument("--feature-transform", metavar="FILE", help="an nnet1 transform to put in front")
    parser.add_argument("--vocabulary", type=Path, metavar="FILE", help="instead, show how these words will be said")
    parser.add_argument("--graph", type=Path, metavar="DIR", help="for --vocabulary (default: the model's own)")
    args = parser.parse_args(argv[1:])
    if args.vocabulary:
        _print_pronunciations(Path(args.model), args.graph, args.vocabulary)
        return
    files = ModelFiles.find(args.model, args.feature_transform)
    with open_source(files.network, files.transform) as source:
        _, description = prepare(source.for_request(files.subsampling))
        description = description.at_subsampling(files.subsampling, source.name)
        lines = {"model": f"{source.name} ({description.origin})", "id": source.model_id}
    for label, text in (lines | _lines(description)).items():
        print(f"{label:<13}{text}")


def _print_pronunciations(model: Path, graph: Path | None, path: Path) -> None:
    """Print a line for each way to say each word, which may be edited and used as a vocabulary."""
    from bridge.cli.recognisers import print_lines
    from bridge.engine.engine import EngineResources
    from bridge.system.callers_words import CallersWords
    from bridge.system.decoders import GraphDecoder
    from bridge.system.discovery import DecodeOverrides
    from bridge.system.system import System

    terms = read_terms(path)
    with ExitStack() as stack:
        decoder = System.open(model, DecodeOverrides(graph), EngineResources(), stack).decoder
        if not isinstance(decoder, GraphDecoder):
            raise InputError(f"{model} has no graph, which a vocabulary needs: see `mkgraph`")
        speller = decoder.graphs.speller
        with error_context(str(path)):
            words = CallersWords(speller, decoder.graphs.symbols, terms)
        for number, ways in words.ways.items():
            spoken = (" ".join(map(speller.names.__getitem__, sounds)) for sounds in dict(ways))
            print_lines(f"{words.spell(number)}\t/{sounds}/" for sounds in spoken)


def _lines(d: Description) -> dict[str, str]:
    """A model's description as labelled lines."""
    s = d.signature
    lines = {"input": f"{_axes(s.input, s.input_layout, d.input_dim)}, {s.dtype}"}
    if d.sample_rate:
        lines["waveform"] = f"{d.sample_rate} Hz, {_SCALES[d.waveform_scale]}"
    if d.toolkit:
        lines["features"] = f"those of {d.toolkit}"
    if d.normalization:
        lines["normalised"] = f"over each utterance, {d.normalization}"
    if s.lengths:
        lines["lengths in"] = f"{s.lengths}, {s.lengths_dtype} {s.lengths_form}"
    if d.ivector_dim:
        lines["i-vector"] = f"{d.ivector_dim} dimensions"
    lines["output"] = f"{_axes(s.output, s.output_layout, d.output_dim)}, {d.output_kind}"
    if s.output_lengths:
        lines["lengths out"] = s.output_lengths
    lines["subsampling"] = f"{d.subsampling}"
    lines["frame shift"] = f"{d.seconds_a_frame():g} s" + (
        "" if d.frame_shift or d.sample_rate else ", from 10 ms frames"
    )
    if d.context:
        lines["context"] = f"{d.context[0]} frames left, {d.context[1]} right"
    if d.chunking and (d.chunking.sees_start or d.chunking.sees_end):
        lines["chunks"] = "--frames-per-chunk and extra context change the result, as in Kaldi"
    if d.priors:
        lines["priors"] = f"{len(d.priors)}, stored"
    if d.tokens:
        lines["tokens"] = f"{len(d.tokens)}: {' '.join(d.tokens[:8])}{' ...' if len(d.tokens) > 8 else ''}"
    if d.transform_digest:
        lines["transform"] = f"included, SHA-256 {d.transform_digest}"
    return lines | {"batching": _BATCHING[d.batching]}


def _axes(name: str, layout: str, dim: int) -> str:
    shape = ",".join(str(dim) if axis == "D" and dim else axis for axis in layout)
    return f"{name} [{shape}]" + (f", {_LAYOUTS[layout]}" if layout in _LAYOUTS else "")
