"""What the programs that turn one table of lattices into another do."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from bridge.dropin.fallback import hand_over
from bridge.errors import InputError, UnsupportedGraphError, error_context
from bridge.kaldi.options import StandardOptions, option
from bridge.kaldi.readers import read_objects
from bridge.kaldi.writers import open_writer
from bridge.lattice.determinize import NO_BEAM, determinize_words, with_one_path_each
from bridge.lattice.frames import FrameCosts, one_frame_an_arc
from bridge.lattice.lattice import Lattice, connect
from bridge.lattice.options import DeterminizeOptions
from bridge.lattice.reader import read_lattice
from bridge.lattice.writer import encode_lattice
from bridge.lm.compose import NgramModel, add_costs
from bridge.lm.const_arpa import load_const_arpa
from bridge.lm.grammar import load_language_fst
from bridge.model.input_file import InputFile
from bridge.overwrites import OutputGuard, require_table

log = logging.getLogger(__name__)


@dataclass
class RescoreOptions(StandardOptions):
    """The options of lattice-lmrescore and lattice-lmrescore-const-arpa."""

    IGNORED = ("num-states-cache",)

    lm_scale: float = option(1.0, "Scale on the language model's costs; -1 takes them off")


@dataclass
class NonCompactOptions(StandardOptions):
    """The options of lattice-determinize-non-compact."""

    IGNORED = ("beam-ratio", "max-loop", "num-loops")

    acoustic_scale: float = option(1.0, "Scale on the acoustic costs while paths are compared")
    beam: float = option(10.0, "The beam for --prune, and the first that is tried once --max-mem is reached")
    prune: bool = option(False, "Keep only the paths within --beam of the best")
    minimize: bool = option(False, "Push and minimize after determinization")
    delta: float = option(DeterminizeOptions.delta, "Tolerance in determinization")
    max_mem: int = option(DeterminizeOptions.max_mem, "Rough limit on memory, which narrows the beam to keep it")


def lattice_lmrescore(argv: Sequence[str], args: RescoreOptions, rspecifier: str, name: str, wspecifier: str) -> None:
    """Add the costs of the language model `name` to each lattice."""
    OutputGuard(wspecifier).protect(rspecifier, name, args.config)
    with ExitStack() as stack:
        file, is_arpa = InputFile(name, stack), argv[0].endswith("-const-arpa")
        try:
            model: NgramModel = load_const_arpa(file) if is_arpa else load_language_fst(file, projects=False)
        except UnsupportedGraphError as error:
            hand_over(argv, args, [file], error)

    def rescore(_: str, lattice: Lattice) -> Lattice:
        scale = args.lm_scale
        with error_context(f"with {name}"):
            return add_costs(with_one_path_each(lattice, 1 / scale), model, scale) if scale else lattice

    _change_table(rspecifier, wspecifier, rescore, compact=True)


def lattice_determinize_non_compact(args: NonCompactOptions, rspecifier: str, wspecifier: str) -> None:
    """Determinise each lattice, and give each frame its own arc and acoustic cost again."""
    if not (args.acoustic_scale and math.isfinite(args.acoustic_scale) and args.beam > 0):
        raise InputError("expected an --acoustic-scale that is not 0, and a --beam above 0")
    OutputGuard(wspecifier).protect(rspecifier, args.config)
    options = DeterminizeOptions(args.beam, minimize=args.minimize, delta=args.delta, max_mem=args.max_mem)

    def determinize(key: str, lattice: Lattice) -> Lattice:
        if not len((lattice := connect(lattice)).arcs):
            return lattice
        costs = FrameCosts(one_frame_an_arc(lattice))
        lattice.arcs["acoustic"] *= args.acoustic_scale
        lattice, beam = determinize_words(lattice, args.beam if args.prune else NO_BEAM, options)
        if beam < (args.beam if args.prune else NO_BEAM):
            log.warning("Determinization reached --max-mem for utterance %s, so its beam is %.3g", key, beam)
        costs.restore(lattice := one_frame_an_arc(lattice))
        return lattice

    _change_table(rspecifier, wspecifier, determinize, compact=False)


def _change_table(
    rspecifier: str, wspecifier: str, change: Callable[[str, Lattice], Lattice], *, compact: bool
) -> None:
    """Write what `change` makes of each key and lattice. As in Kaldi, one with no path is left out with a warning."""
    require_table(rspecifier)
    done = failed = 0
    with open_writer(wspecifier) as write:
        for key, lattice in read_objects(rspecifier, read_lattice):
            with error_context(f"utterance {key}"):
                changed = change(key, lattice)
            if len(changed.arcs):
                write.encoded(key, encode_lattice(changed, compact=compact, binary=write.binary))
                done += 1
            else:
                log.warning("Empty lattice for utterance %s", key)
                failed += 1
        log.info("Done %d lattices, failed for %d", done, failed)
        if not done:
            raise InputError("expected at least one lattice that is left with a path")
