"""`kaldi-bridge decode`."""

import argparse
import logging
import shlex
import shutil
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from bridge.cli.arguments import make_parser, positive
from bridge.cli.connecting import add_access_arguments
from bridge.cli.placing import place_model
from bridge.cli.resources import add_resource_arguments
from bridge.decode.assembling import Choices, assemble, chosen_file
from bridge.decode.checks import check_sizes, check_tokens
from bridge.decode.data import Data
from bridge.decode.decoding import check_folder, decode
from bridge.decode.system import Search
from bridge.dropin.decoder import SEARCH_HELP, SEARCHES, choose_search
from bridge.errors import InputError
from bridge.kaldi.programs import use_kaldi
from bridge.model.device import usable_cores
from bridge.model.folder import ModelFolder
from bridge.model.source import open_source
from bridge.rpc.address import ENVIRONMENT_VARIABLE

log = logging.getLogger(__name__)

_CHUNK_OPTIONS = (
    *("frames_per_chunk", "extra_left_context", "extra_right_context"),
    *("extra_left_context_initial", "extra_right_context_final"),
)


def run(argv: list[str]) -> None:
    args = _parser().parse_args(argv[1:])
    args.decoder = choose_search(args.decoder)
    use_kaldi()
    if args.cmd and not shutil.which(args.cmd[0]):
        raise InputError(f"--cmd {args.cmd[0]}: no such program")
    experiment = ModelFolder.find(args.model.absolute())
    if args.srcdir:
        if not args.srcdir.is_dir():
            raise InputError(f"{args.srcdir}: no such folder")
        experiment = replace(experiment, folder=args.srcdir.absolute())
    named = [args.transition_model, args.class_frame_counts, args.feature_transform, args.data / "text"]
    check_folder(args.out, [*experiment.parts, *map(Path, filter(None, named))])
    with ExitStack() as stack:
        transform = chosen_file(args.feature_transform, experiment.transform)
        source = stack.enter_context(open_source(experiment.network, transform))
        system = assemble(experiment, source, _choices(args))
        waveforms = bool(system.description.sample_rate)
        data = Data.read(args.data, waveforms=waveforms, cmvn=system.cmvn is not None, ivectors=system.ivectors)
        check_sizes(system, data)
        where, precision, reservation = place_model(stack, args, source, system)
        if not args.trust_tokens:
            check_tokens(system, data, where)
        model_id = f"{source.model_id} {precision}"
        report = decode(system, model_id, data, args.out.absolute(), args.nj, [*args.cmd, *reservation], where)
    log.info("Decoded %d utterances into %s", len(data.keys), args.out)
    if report:
        print(f"{report}\n", end="")


def _parser() -> argparse.ArgumentParser:
    parser = make_parser(
        "decode", "kaldi-bridge decode --model exp/dnn --graph exp/dnn/graph --data data/test --out decode"
    )
    add = parser.add_argument
    add("--model", required=True, type=Path, help="an experiment folder, or a model file in one")
    add("--graph", required=True, type=Path, metavar="DIR", help="has HCLG.fst and words.txt")
    add("--data", required=True, type=Path, metavar="DIR", help="has feats.scp or wav.scp, and text for a WER")
    add("--out", required=True, type=Path, metavar="DIR", help="the decode folder to write or resume")
    add("--ivectors", type=Path, metavar="DIR", help="has ivector_online.scp and ivector_period")
    add("--nj", type=positive(int), default=usable_cores(), metavar="N", help="jobs (default: one a core)")
    add("--cmd", type=shlex.split, default=[], help="a launcher such as 'slurm.pl --mem 4G' (default: run here)")
    add("--server", metavar="ADDR[,ADDR]", help=f"servers to use (default: ${ENVIRONMENT_VARIABLE}, or start one)")
    add("--frame-shift", type=positive(float), metavar="S", help="seconds an output frame (default: the model's)")
    add("--trust-tokens", action="store_true", help="do not test a CTC graph's tokens against the model's output")
    add_resource_arguments(parser)
    add_access_arguments(parser)
    add = parser.add_argument_group("instead of what the model's folder has (empty for none)").add_argument
    add("--srcdir", type=Path, metavar="DIR", help="the experiment folder, for a model kept elsewhere")
    add("--transition-model", type=Path, metavar="FILE")
    add("--feature-transform", metavar="FILE")
    add("--class-frame-counts", metavar="FILE")
    add = parser.add_argument_group("nnet3 models (as for nnet3-compute)").add_argument
    add("--frame-subsampling-factor", type=positive(int), metavar="N")
    for name in _CHUNK_OPTIONS:
        add(f"--{name.replace('_', '-')}", type=int, metavar="N")
    add("--looped", action="store_true", default=None)
    add = parser.add_argument_group("search (the defaults are those of Kaldi's recipes for such a model)").add_argument
    add("--search", dest="decoder", choices=SEARCHES, help=SEARCH_HELP)
    for name, default in vars(Search()).items():
        add(f"--{name.replace('_', '-')}", type=positive(type(default)), metavar="X")
    return parser


def _choices(args: argparse.Namespace) -> Choices:
    def given(*names: str) -> dict[str, Any]:
        return {name: value for name, value in vars(args).items() if name in names and value is not None}

    return Choices(
        **given(*(field.name for field in fields(Choices))),
        search=given(*vars(Search())),
        chunks=given(*_CHUNK_OPTIONS, "looped"),
    )
