"""The arguments that say what features a model takes, where its folder does not."""

import argparse
from pathlib import Path

from bridge.features.front_end import FeatureOverrides


def add_feature_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the fields of `FeatureOverrides`."""
    group = parser.add_argument_group("features from audio (default: what the model's folder records)")
    kinds = group.add_mutually_exclusive_group()
    kinds.add_argument("--mfcc-config", type=Path, metavar="FILE", help="such as conf/mfcc_hires.conf")
    kinds.add_argument("--fbank-config", type=Path, metavar="FILE")
    group.add_argument(
        "--ivector-extractor", type=Path, metavar="DIR", help="such as exp/nnet3/extractor, or its config"
    )
    group.add_argument("--dither", type=float, metavar="X", help="0 for none; it is the same in every run")


def features_from(args: argparse.Namespace) -> FeatureOverrides:
    """What the arguments of `add_feature_arguments` ask for."""
    return FeatureOverrides(args.mfcc_config, args.fbank_config, args.ivector_extractor, args.dither)
