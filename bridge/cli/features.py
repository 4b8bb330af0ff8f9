"""`kaldi-bridge features`."""

from pathlib import Path

from bridge.allocator import reuse_message_memory
from bridge.cli.arguments import make_parser
from bridge.cli.feature_arguments import add_feature_arguments, features_from
from bridge.features.tables import write_features
from bridge.model.description import Description
from bridge.model.folder import ModelFolder


def run(argv: list[str]) -> None:
    parser = make_parser("features", "kaldi-bridge features --model model scp:wav.scp ark:feats.ark ark:ivectors.ark")
    add = parser.add_argument
    add("--model", required=True, type=Path, metavar="DIR", help="a model's folder, or a model file in one")
    add("--srcdir", type=Path, metavar="DIR", help="the experiment folder, for a model kept elsewhere")
    add("--spk2utt", default="", metavar="TABLE", help="i-vectors adapt across a speaker's utterances")
    add("--segments", default="", metavar="FILE", help="the utterances within the recordings")
    add("waves", metavar="WAV_RSPEC")
    add("features", metavar="FEATS_WSPEC")
    add("ivectors", metavar="IVECTOR_WSPEC", nargs="?")
    add_feature_arguments(parser)
    args = parser.parse_args(argv[1:])

    reuse_message_memory()
    folder = ModelFolder.find(args.model, args.srcdir)
    outputs = list(filter(None, [args.features, args.ivectors]))
    write_features(folder, _describe(folder), features_from(args), args.waves, args.segments, args.spk2utt, outputs)


def _describe(folder: ModelFolder) -> Description | None:
    """Read an exported model's description of its features. Other models have none, and are not loaded."""
    if folder.network.suffix != ".onnx":
        return None
    from bridge.importer.prepare import prepare
    from bridge.model.source import open_source

    with open_source(folder.network) as source:
        return prepare(source)[1]
