"""The `kaldi-bridge` executable. It imports only the command that is run."""

import gc
import importlib
import io
import logging
import os
import signal
import sys
from types import ModuleType
from typing import NoReturn

from bridge import __version__
from bridge.errors import BridgeError, ReaderGoneError
from bridge.files import discard_unfinished
from bridge.kaldi.log import log_to_stderr
from bridge.kaldi.streams import is_stdout_abandoned

log = logging.getLogger(__name__)

# name: (module, summary)
COMMANDS = {
    "transcribe": ("transcribe", "turn audio files into words, with times and confidences"),
    "align": ("align", "give times to the words of a known transcript"),
    "features": ("features", "write the features and online i-vectors that a model takes"),
    "nnet-forward": ("nnet_forward", "Kaldi's nnet-forward, for nnet1 and ONNX models"),
    "nnet3-compute": ("nnet3_compute", "Kaldi's nnet3-compute, for nnet3 and ONNX models"),
    "nnet3-latgen-faster": ("nnet3_latgen_faster", "Kaldi's nnet3-latgen-faster, likewise"),
    "latgen-faster-mapped": ("latgen_faster_mapped", "Kaldi's latgen-faster-mapped, with a faster search"),
    "online2-wav-nnet3-latgen-faster": ("online2", "Kaldi's online decoder of recordings"),
    "gmm-latgen-faster": ("gmm_latgen_faster", "Kaldi's gmm-latgen-faster, likewise"),
    "nnet3-align-compiled": ("nnet3_align_compiled", "Kaldi's nnet3-align-compiled, likewise"),
    "lattice-determinize-non-compact": ("lattice_determinize", "Kaldi's lattice-determinize-non-compact"),
    "lattice-lmrescore": ("lattice_lmrescore", "Kaldi's lattice-lmrescore, and lattice-lmrescore-const-arpa"),
    "env": ("env", "print the shell lines that put Kaldi's program names first on PATH"),
    "serve": ("serve", "hold models and run them for any number of jobs"),
    "status": ("status", "show a server's models, device and load"),
    "import": ("import_model", "write a model as one self-contained ONNX file"),
    "info": ("info", "show what a model takes and gives, and how it will be batched"),
    "mkgraph": ("mkgraph", "build the graph and transition model for a CTC model"),
    "decode": ("decode", "decode a data folder to lattices, text, CTM and WER"),
    "score": ("score", "score a decode folder's lattices, as steps/score_kaldi.sh does"),
    "doctor": ("doctor", "check Kaldi, onnxruntime, the GPU, PATH and the server, with remedies"),
    "install-kaldi": ("install_kaldi", "install conda-forge's build of Kaldi into a folder"),
}
# The commands that only `decode` runs, and their modules.
_JOB_COMMANDS = {"decode-job": "decode_job", "rescore-job": "rescore_job"}
_KALDI_NAMES = [name for name, (_, summary) in COMMANDS.items() if summary.startswith("Kaldi's")]
_UNWIND_SECONDS = 20
ALIASES = {
    "gmm-latgen-faster-parallel": "gmm-latgen-faster",
    "latgen-faster-mapped-parallel": "latgen-faster-mapped",
    "lattice-lmrescore-const-arpa": "lattice-lmrescore",
    "nnet3-compute-batch": "nnet3-compute",
    "nnet3-latgen-faster-batch": "nnet3-latgen-faster",
    "nnet3-latgen-faster-lookahead": "nnet3-latgen-faster",
    "nnet3-latgen-faster-looped": "nnet3-latgen-faster",
    "nnet3-latgen-faster-looped-parallel": "nnet3-latgen-faster",
    "nnet3-latgen-faster-parallel": "nnet3-latgen-faster",
}


def main() -> NoReturn:
    """Run the command in `sys.argv`."""
    status = _run(sys.argv[1:])
    sys.stderr.flush()
    # A reading thread may be blocked on a pipe that never closes; there is nothing left to tidy.
    os._exit(status)


def _run(argv: list[str]) -> int:
    if argv[:1] == ["--version"]:
        print(f"kaldi-bridge {__version__}", flush=True)
        return 0
    if argv[:1] in (["-h"], ["--help"], ["help"]):
        print(_usage(), flush=True)
        return 0
    if not argv or (command := ALIASES.get(argv[0], argv[0])) not in (*COMMANDS, *_JOB_COMMANDS):
        print(_usage(), *(f"\nUnknown command {word!r}." for word in argv[:1]), sep="\n", file=sys.stderr)
        return 2
    # numpy's BLAS would start a thread a core in every job, for which `bridge.blas` has no use.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # gRPC's failures reach the user through our own messages.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # file names may hold any bytes
    log_to_stderr(argv[0])
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, _exit_at_once if command in (*_KALDI_NAMES, *_JOB_COMMANDS) else _unwind)
    module = COMMANDS[command][0] if command in COMMANDS else _JOB_COMMANDS[command]
    try:
        try:
            return int(_imported(f"bridge.cli.{module}").run(argv) or 0)
        finally:
            sys.stdout.flush()
    except (BridgeError, OSError) as error:
        if isinstance(error, ReaderGoneError | BrokenPipeError) and is_stdout_abandoned():
            return 128 + signal.SIGPIPE  # as Kaldi's programs end when `feat-to-dim` or `head` has read enough
        log.error("%s", error)
    except MemoryError:
        log.error("out of memory")
    except SystemExit as error:
        return int(error.code or 0)
    return 1


def _imported(name: str) -> ModuleType:
    """Import a module. Looking for garbage among all that it loads would take a tenth of a short job's time."""
    gc.disable()
    module = importlib.import_module(name)
    gc.freeze()
    gc.enable()
    return module


def _exit_at_once(number: int, _: object) -> NoReturn:
    """Handle a signal by exiting, since an exception raised here could leave one of gRPC's locks held.

    The commands of our pipes end as we close them.
    """
    discard_unfinished()
    os._exit(128 + number)


def _unwind(number: int, _: object) -> NoReturn:
    """Handle a signal by raising, so that jobs are ended and folders removed; but exit if that hangs."""
    signal.signal(signal.SIGALRM, lambda *_: _exit_at_once(number, None))
    signal.alarm(_UNWIND_SECONDS)
    raise SystemExit(128 + number)


def _usage() -> str:
    commands = "\n".join(f"  {name:<21} {summary}" for name, (_, summary) in COMMANDS.items())
    return (
        f"usage: kaldi-bridge COMMAND [--help]\n\n{commands}\n\n"
        "examples:\n  kaldi-bridge transcribe --model vosk-model-br-0.8 talk.mp3 --format srt\n"
        "  kaldi-bridge decode --model exp/dnn --graph exp/dnn/graph --data data/test --out decode"
    )
