"""The arguments that name a model and its graph, and say what their folders do not."""

import argparse
from dataclasses import fields
from pathlib import Path
from typing import Any

from bridge.cli.arguments import positive
from bridge.cli.feature_arguments import add_feature_arguments, features_from
from bridge.kaldi.options import flag_of
from bridge.system.discovery import DecodeOverrides
from bridge.system.setup import RecipeBeams

_CHUNK_OPTIONS = (
    *("frames_per_chunk", "extra_left_context", "extra_right_context"),
    *("extra_left_context_initial", "extra_right_context_final"),
)


def add_system_arguments(parser: argparse.ArgumentParser, *, needs_model: bool = True) -> None:
    """Declare --model, and the fields of `DecodeOverrides` that `decode` and `transcribe` share."""
    add = parser.add_argument
    add(
        "--model",
        required=needs_model,
        type=Path,
        help="a published model's or an experiment's folder, or a model in one"
        + ("" if needs_model else "; or a served name"),
    )
    add("--graph", type=Path, metavar="DIR", help="has HCLG.fst, or HCLr.fst and Gr.fst (default: the model's own)")
    add("--frame-shift", type=positive(float), metavar="S", help="seconds an output frame (default: the model's)")
    add = parser.add_argument_group("instead of what the model's folder has (empty for none)").add_argument
    add("--srcdir", type=Path, metavar="DIR", help="the experiment folder, for a model kept elsewhere")
    add("--transition-model", type=Path, metavar="FILE")
    add("--feature-transform", metavar="FILE")
    add("--class-frame-counts", metavar="FILE")
    add("--frame-subsampling-factor", type=positive(int), metavar="N")
    add_recognition_arguments(parser)


def add_recognition_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options for features, chunks and beams."""
    add_feature_arguments(parser)
    add = parser.add_argument_group("nnet3 models (as for nnet3-compute)").add_argument
    for name in _CHUNK_OPTIONS:
        add(flag_of(name), type=int, metavar="N")
    add = parser.add_argument_group("search (default: the folder's, or that of Kaldi's recipes)").add_argument
    for name, default in RecipeBeams().search_options.items():
        add(flag_of(name), type=positive(type(default)), metavar="X")
    add("--trust-tokens", action="store_true", help="do not test a CTC graph's tokens against the model")


def overrides_from(args: argparse.Namespace, **others: Any) -> DecodeOverrides:
    """What the arguments say of the system. `others` are the fields that the command itself decides."""

    def given(*names: str) -> dict[str, Any]:
        return {name: value for name, value in vars(args).items() if name in names and value is not None}

    return DecodeOverrides(
        **given(*(field.name for field in fields(DecodeOverrides))),
        beams=given(*vars(RecipeBeams())),
        chunks=given(*_CHUNK_OPTIONS, "looped"),
        features=features_from(args),
        **others,
    )
