"""`kaldi-bridge import`."""

import logging
from pathlib import Path

from bridge.cli.arguments import make_parser
from bridge.errors import InputError
from bridge.files import replace_file
from bridge.importer.convert import convert
from bridge.model.experiment import model_files
from bridge.model.source import open_source

log = logging.getLogger(__name__)


def run(argv: list[str]) -> None:
    parser = make_parser("import", "kaldi-bridge import exp/dnn dnn.onnx")
    parser.add_argument("model", metavar="MODEL", help="a Kaldi or ONNX model, or an experiment folder")
    parser.add_argument("out", metavar="OUT.onnx", type=Path)
    parser.add_argument("--feature-transform", metavar="FILE", help="an nnet1 transform to put in front")
    args = parser.parse_args(argv[1:])

    with open_source(*model_files(args.model, args.feature_transform)) as source:
        for file in filter(None, [source.network, source.transform]):
            if file.format != "onnx" and file.path and args.out.exists() and args.out.samefile(file.path):
                raise InputError(f"{args.out} is the Kaldi file being imported: expected another name")
        replace_file(args.out, convert(source))
    log.info("Imported %s as %s", source.name, args.out)
