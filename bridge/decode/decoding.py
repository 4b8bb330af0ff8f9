"""A whole decode: check, serve, run the jobs, account for every utterance, score."""

import logging
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from bridge.decode.checks import check_sizes
from bridge.decode.data import Data
from bridge.decode.jobs import Job, run_jobs
from bridge.decode.programs import first_error
from bridge.decode.scoring import Symbols, read_transcripts, score, write_ctm
from bridge.decode.system import System
from bridge.engine.local import Engine
from bridge.errors import BridgeError, InputError
from bridge.kaldi.text import to_text, write_lines, write_map
from bridge.model.device import choose_device
from bridge.model.source import ModelSource
from bridge.rpc.address import parse_address
from bridge.rpc.client import Client
from bridge.rpc.server import serving

log = logging.getLogger(__name__)


@contextmanager
def private_server(source: ModelSource, device: str, threads: int) -> Iterator[str]:
    """The address of a server inside this process, which therefore cannot outlive it."""
    # Not $TMPDIR: batch systems set it to paths too long for a socket.
    with (
        tempfile.TemporaryDirectory(prefix="kaldi-bridge-", dir="/tmp") as folder,
        Engine(choose_device(device), threads) as engine,
        serving(engine, [source], parse_address(f"unix:{folder}/server.sock")) as address,
    ):
        yield str(address)


def decode(
    system: System, source: ModelSource, data: Data, out: Path, server: str, nj: int, launcher: str | None
) -> str | None:
    """Fill the decode folder `out`. Returns the WER report, if there are references."""
    if any((out / name).exists() for name in ("feats.scp", "wav.scp", "utt2spk")):
        raise InputError(f"{out} is a data folder, whose text would be overwritten: expected a decode folder")
    symbols = Symbols(system.graph / "words.txt")
    with Client(server) as client:
        model = client.find(source).info
    check_sizes(system, data, model.input_dim, model.output_dim)

    shares = data.split(nj, by_speaker=bool(system.options("online_cmvn_opts")))
    jobs = [Job(out, number, keys) for number, keys in enumerate(shares, 1)]
    _clear(out)
    write_lines(out / "num_jobs", [str(len(jobs))])
    for job in jobs:
        data.write_subset(list(job.keys), job.folder)
        script = system.job_script(job.folder, server, job.lattices)
        write_lines(job.script, [f"{script} && touch {shlex.quote(str(job.done))}"])
    run_jobs(jobs, launcher)
    _check_jobs(jobs, out)

    transcripts = read_transcripts(jobs, symbols)
    write_map(out / "text", transcripts.items())
    write_ctm(system, jobs, symbols, out)
    if skipped := [key for key in data.feats if key not in transcripts]:
        raise _incomplete(skipped, out, f"the warnings in {out / 'log'} say why")
    return _write_wer(data, transcripts, out)


def _clear(out: Path) -> None:
    """Remove an earlier decode's results, so that none can pass for this one's."""
    (out / "log").mkdir(parents=True, exist_ok=True)
    for pattern in ("lat.*.gz", "log/decode.*.log", "text", "ctm", "wer", "skipped"):
        for path in out.glob(pattern):
            path.unlink()
    for script in out.glob("jobs/*/run.sh"):
        shutil.rmtree(script.parent)


def _check_jobs(jobs: Sequence[Job], out: Path) -> None:
    if not (failed := [job for job in jobs if not job.done.exists()]):
        return
    for job in failed:
        reason = first_error(to_text(job.log.read_bytes())) if job.log.exists() else "it never started"
        log.error("Job %s failed, see %s: %s", job.number, job.log, reason)
        job.lattices.unlink(missing_ok=True)
    keys = [key for job in failed for key in job.keys]
    raise _incomplete(keys, out, f"{len(failed)} of {len(jobs)} jobs failed")


def _incomplete(keys: Sequence[str], out: Path, reason: str) -> BridgeError:
    write_lines(out / "skipped", keys)
    return BridgeError(f"{len(keys)} utterances were not decoded ({reason}): {' '.join(keys)}")


def _write_wer(data: Data, transcripts: dict[str, str], out: Path) -> str | None:
    if data.references is None:
        return None
    if unscored := [key for key in transcripts if key not in data.references]:
        log.warning("Not scored, for want of a line in %s: %s", data.folder / "text", " ".join(unscored))
    if len(unscored) == len(transcripts):
        return None
    if absent := [key for key in data.references if key not in transcripts]:
        log.warning("Not scored, for want of features: %s", " ".join(absent))
    report = score(data.references, transcripts, out / "jobs").rstrip()
    write_lines(out / "wer", [report])
    return report
