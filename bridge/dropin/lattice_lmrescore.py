"""What lattice-lmrescore and lattice-lmrescore-const-arpa do."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from bridge.dropin.fallback import hand_over
from bridge.errors import InputError, UnsupportedGraphError, error_context
from bridge.kaldi.options import StandardOptions, option
from bridge.kaldi.readers import read_objects
from bridge.kaldi.writers import open_writer
from bridge.lattice.determinize import with_one_path_each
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
    """The options of both programs."""

    IGNORED = ("num-states-cache",)

    lm_scale: float = option(1.0, "Scale on the language model's costs; -1 takes them off")


def lattice_lmrescore(argv: Sequence[str], args: RescoreOptions, rspecifier: str, name: str, wspecifier: str) -> None:
    """Add the costs of the language model `name` to each lattice."""
    require_table(rspecifier)
    OutputGuard(wspecifier).protect(rspecifier, name, args.config)
    done = failed = 0
    with ExitStack() as stack:
        file, is_arpa = InputFile(name, stack), argv[0].endswith("-const-arpa")
        try:
            model: NgramModel = load_const_arpa(file) if is_arpa else load_language_fst(file, projects=False)
        except UnsupportedGraphError as error:
            hand_over(argv, args, [file], error)
        write = stack.enter_context(open_writer(wspecifier))
        for key, lattice in read_objects(rspecifier, read_lattice):
            if scale := args.lm_scale:
                with error_context(f"utterance {key}, with {name}"):
                    lattice = add_costs(with_one_path_each(lattice, 1 / scale), model, scale)
            if scale and not len(lattice.arcs):
                log.warning("Empty lattice for utterance %s (incompatible LM?)", key)
                failed += 1
            else:
                write.encoded(key, encode_lattice(lattice, compact=True, binary=write.binary))
                done += 1
        log.info("Done %d lattices, failed for %d", done, failed)
        if not done:
            raise InputError("expected at least one lattice with a path that the language model allows")
