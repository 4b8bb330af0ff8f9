"""The commands of a decode's job, for the data whose tables are in one folder."""

import sys
from collections.abc import Mapping
from pathlib import Path

from bridge.decode.plan import Plan
from bridge.features.front_end import find_extractor
from bridge.kaldi.options import to_arguments
from bridge.kaldi.programs import Command, pipeline
from bridge.kaldi.text import read_number
from bridge.system.setup import DecodeSetup

_BRIDGE = [sys.executable, "-P", "-m", "bridge"]


def audio_steps(setup: DecodeSetup, tables: Path) -> list[Command]:
    """The commands, one after another, that make features, i-vectors and CMVN statistics from wav.scp."""
    folder = setup.model_folder
    options = {"model": folder.network, "srcdir": folder.path, "spk2utt": f"ark:{tables}/spk2utt"}
    options |= {"segments": tables / "segments"} if (tables / "segments").exists() else {}
    names = ["feats", "ivector_online"] if setup.description.ivector_dim and not setup.ivectors else ["feats"]
    outputs = [f"ark,scp:{tables}/{name}.ark,{tables}/{name}.scp" for name in (*names, "cmvn")]
    arguments = to_arguments({**options, **setup.features.given})
    steps: list[Command] = [[*_BRIDGE, "features", *arguments, "--", f"scp:{tables}/wav.scp", *outputs[:-1]]]
    if setup.cmvn is not None:
        steps.append(["compute-cmvn-stats", f"--spk2utt=ark:{tables}/spk2utt", f"scp:{tables}/feats.scp", outputs[-1]])
    return steps


def stream_command(plan: Plan, tables: Path, extra_options: Mapping[str, object]) -> Command:
    """The command of a job that goes from wav.scp to lattices, on stdout, in one process."""
    folder, overrides = plan.setup.model_folder, plan.overrides
    options: dict[str, object] = {"like": plan.like, "tables": tables, "model": folder.network, "srcdir": folder.path}
    options |= {"graph": plan.setup.graph, "transition_model": plan.setup.transition_model}
    names = ("feature_transform", "class_frame_counts", "frame_shift", "frame_subsampling_factor")
    options |= {name: value for name in names if (value := getattr(overrides, name)) is not None}
    options |= {**overrides.features.given, **overrides.beams, **overrides.chunks}
    options.pop("post_decode_acwt", None)
    options["stored_scale"] = plan.setup.beams.post_decode_acwt
    flags = ["--trust-tokens", *["--looped"] * bool(options.pop("looped", False))]  # `preflight` has tested them
    return [*_BRIDGE, "decode-job", *flags, *to_arguments({**options, **extra_options})]


def feature_commands(setup: DecodeSetup, tables: Path) -> list[Command]:
    """The pipeline from feats.scp to the network's input."""
    # A plain copy, except that it skips an empty utterance, which would end apply-cmvn and the whole job.
    commands: list[Command] = [["subsample-feats", "--n=1", f"scp:{tables}/feats.scp", "ark:-"]]
    if setup.online_cmvn:
        options, stats = setup.online_cmvn
        commands.append(["apply-cmvn-online", *options, f"--spk2utt=ark:{tables}/spk2utt", stats, "ark:-", "ark:-"])
    if setup.cmvn is not None:
        speakers = [f"--utt2spk=ark:{tables}/utt2spk", f"scp:{tables}/cmvn.scp"]
        commands.append(["apply-cmvn", *setup.cmvn, *speakers, "ark:-", "ark:-"])
    if setup.deltas is not None:
        commands.append(["add-deltas", *setup.deltas, "ark:-", "ark:-"])
    if setup.lda:
        commands.append(["splice-feats", *setup.options("splice_opts"), "ark:-", "ark:-"])
        commands.append(["transform-feats", setup.lda, "ark:-", "ark:-"])
    return commands


def decode_command(setup: DecodeSetup, tables: Path, extra_options: Mapping[str, object]) -> Command:
    """The network and the search. It writes lattices to stdout, and best paths among the tables."""
    options: dict[str, object] = {"frame_subsampling_factor": setup.subsampling, **setup.chunks}
    if setup.description.origin != "nnet3":
        options |= {"feature_transform": setup.transform, "class_frame_counts": setup.counts}
    if period := _ivector_period(setup):
        options |= {"online_ivectors": f"scp:{tables}/ivector_online.scp", "online_ivector_period": period}
    if setup.ctc:
        options["greedy_path"] = tables / "greedy.int"
    inputs = f"ark:{pipeline(*feature_commands(setup, tables))} |"
    if setup.description.sample_rate:
        inputs, options["resample"] = f"scp:{tables}/wav.scp", True
        if (tables / "segments").exists():
            options["segments"] = tables / "segments"
    options |= setup.beams.search_options
    options |= {"allow_partial": True, "search": setup.search, "transition_model": setup.transition_model}
    files: Command = [setup.model_folder.network, *setup.graph_files, inputs]
    arguments = to_arguments({**options, **extra_options})
    program = "nnet3-latgen-faster-lookahead" if setup.is_composed else "nnet3-latgen-faster"
    return [*_BRIDGE, program, *arguments, "--", *files, "ark:-", f"ark,t,f:{tables}/words.int"]


def storage_commands(plan: Plan) -> list[Command]:
    """The pipeline from the decoder's lattices to lat.JOB.gz."""
    setup = plan.setup
    commands: list[Command] = []
    if plan.rescoring:
        commands.append([*_BRIDGE, "rescore-job", str(setup.beams.acoustic_scale), *plan.rescoring.files])
    if (scale := setup.beams.post_decode_acwt) != 1 and not plan.uses_streams:
        commands.append(["lattice-scale", f"--acoustic-scale={scale}", "ark:-", "ark:-"])
    return [*commands, ["gzip", "-c"]]


def best_path_commands(setup: DecodeSetup, tables: Path) -> list[Command]:
    """The pipeline that replaces the search's best paths with those of the stored lattices."""
    scale = f"--acoustic-scale={setup.beams.stored_scale}"
    return [["gunzip", "-c", tables / "lat.gz"], ["lattice-best-path", scale, "ark:-", f"ark,t:{tables}/words.int"]]


def _ivector_period(setup: DecodeSetup) -> int:
    if setup.ivectors:
        return read_number(setup.ivectors / "ivector_period", int)
    extractor = setup.description.ivector_dim and find_extractor(setup.model_folder, setup.features)
    return extractor.ivector_period if extractor else 0
