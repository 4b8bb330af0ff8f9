"""`kaldi-bridge decode`."""

import argparse
import dataclasses
import logging
from contextlib import ExitStack
from pathlib import Path

from bridge.cli.arguments import add_device_arguments, make_parser, positive
from bridge.decode.data import Data
from bridge.decode.decoding import decode, private_server
from bridge.decode.programs import use_kaldi
from bridge.decode.system import Search, System
from bridge.errors import InputError
from bridge.model.device import usable_cores
from bridge.model.experiment import Experiment
from bridge.model.source import open_source

log = logging.getLogger(__name__)


def run(argv: list[str]) -> None:
    args = _parser().parse_args(argv[1:])
    use_kaldi()
    system = _system(args)
    data = Data.read(args.data, needs_cmvn=bool(system.options("cmvn_opts")))
    with ExitStack() as stack:
        source = stack.enter_context(open_source(system.experiment.network, system.transform))
        if source.network.format == "nnet1" and not system.counts and args.class_frame_counts is None:
            raise InputError(f"{system.experiment.folder}: expected ali_train_pdf.counts, for the priors")
        server = args.server or stack.enter_context(private_server(source, args.device, args.threads))
        report = decode(system, source, data, args.out.absolute(), server, args.nj, args.cmd)
    log.info("Decoded %d utterances into %s", len(data.feats), args.out)
    if report:
        print(report)


def _parser() -> argparse.ArgumentParser:
    parser = make_parser(
        "decode", "kaldi-bridge decode --model exp/dnn --graph exp/dnn/graph --data data/test --out decode"
    )
    add = parser.add_argument
    add("--model", required=True, type=Path, help="an experiment folder, or a model file in one")
    add("--graph", required=True, type=Path, metavar="DIR", help="has HCLG.fst and words.txt")
    add("--data", required=True, type=Path, metavar="DIR", help="has feats.scp, and text for a WER")
    add("--out", required=True, type=Path, metavar="DIR", help="the decode folder to write")
    add("--nj", type=positive(int), default=usable_cores(), metavar="N", help="jobs (default: one a core)")
    add("--cmd", help="a launcher such as 'run.pl' or 'slurm.pl --mem 4G' (default: run the jobs here)")
    add("--server", metavar="ADDR", help="use this server instead of starting one")
    add("--frame-shift", type=positive(float), default=0.01, metavar="S", help="seconds a frame, for the CTM")
    add_device_arguments(parser)
    add = parser.add_argument_group("instead of what the model's folder has (empty for none)").add_argument
    add("--srcdir", type=Path, metavar="DIR", help="the experiment folder, for a model kept elsewhere")
    add("--transition-model", type=Path, metavar="FILE")
    add("--feature-transform", metavar="FILE")
    add("--class-frame-counts", metavar="FILE")
    add = parser.add_argument_group("search (the defaults are those of Kaldi's scripts)").add_argument
    for name, default in vars(Search()).items():
        add(f"--{name.replace('_', '-')}", type=positive(type(default)), metavar="X")
    return parser


def _system(args: argparse.Namespace) -> System:
    experiment = Experiment.find(args.model.absolute())
    if args.srcdir:
        experiment = dataclasses.replace(experiment, folder=args.srcdir.absolute())
    graph = args.graph.absolute()
    places = (
        [args.transition_model]
        if args.transition_model
        else [folder / "final.mdl" for folder in (experiment.folder, graph, graph.parent)]
    )
    for choices in ([experiment.folder], [graph / "HCLG.fst"], places):
        if not any(path.exists() for path in choices):
            raise InputError(f"expected to find {' or '.join(map(str, choices))}")
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(Search)}
    return System(
        experiment,
        transform=_chosen(args.feature_transform, experiment.transform),
        counts=_chosen(args.class_frame_counts, experiment.counts),
        transition_model=next(path for path in places if path.exists()).absolute(),
        graph=graph,
        search=Search(**{name: value for name, value in given.items() if value is not None}),
        frame_shift=args.frame_shift,
    )


def _chosen(option: str | None, default: Path | None) -> Path | None:
    if option is None:
        return default
    return Path(option).absolute() if option else None
