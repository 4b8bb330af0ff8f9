"""A whole decode: run the jobs that are not done yet, account for every utterance, and score."""

import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path

from bridge.decode.data_dir import DataDir
from bridge.decode.jobs import Job, fingerprint, log_path
from bridge.decode.launcher import run_jobs
from bridge.decode.output_folder import check_folder, clear_results, locked, replacing_results
from bridge.decode.placement import Compute, Placement, place, place_in_jobs
from bridge.decode.plan import Plan
from bridge.decode.preflight import check_sizes, check_tokens
from bridge.decode.results import read_transcripts, recipe_sweep, write_ctm, write_wer
from bridge.errors import BridgeError, InputError
from bridge.kaldi.programs import first_error, use_kaldi
from bridge.kaldi.text import to_text, write_lines, write_map
from bridge.lattice.reader import read_gzipped
from bridge.model.folder import ModelFolder
from bridge.model.source import open_source
from bridge.system.discovery import DecodeOverrides, chosen_file, find_setup
from bridge.system.feature_pipeline import FeaturePipeline
from bridge.system.graphs import read_words

log = logging.getLogger(__name__)


def decode(model: Path, overrides: DecodeOverrides, data_folder: Path, out: Path, compute: Compute, like: str) -> str:
    """Check everything, fill the decode folder `out`, and return the WER report. `like` is as in `Plan`."""
    if like != "decode" and (overrides.ivectors or overrides.search == "kaldi" or compute.servers.server):
        raise InputError(
            f"--like {like} runs that recogniser in each job: expected no --ivectors, --search or --server"
        )
    if like != "decode":
        overrides = replace(overrides, search="bridge")
    folder = ModelFolder.find(model.absolute(), overrides.srcdir)
    named = [overrides.transition_model, overrides.class_frame_counts, overrides.feature_transform]
    check_folder(out, [*folder.parts, data_folder / "text", *map(Path, filter(None, named))])
    with ExitStack() as stack:
        source = stack.enter_context(
            open_source(folder.network, chosen_file(overrides.feature_transform, folder.transform))
        )
        setup = find_setup(folder, source, overrides)
        if setup.is_composed and setup.search == "kaldi":
            raise InputError(f"{setup.graph} has no HCLG.fst, which Kaldi's search needs: expected --search=bridge")
        data = DataDir.read(data_folder, setup, prefers_audio=like != "decode")
        plan = Plan(setup, overrides, like, from_audio="wav.scp" in data.tables)
        if not plan.uses_streams or setup.ctc:
            use_kaldi()
        if data.needs_features:
            features = FeaturePipeline(setup)
            data = replace(data, frame_shift=features.shift / features.rate)
        else:
            check_sizes(setup, data)
        placement = place(compute, source, setup, stack) if like == "decode" else place_in_jobs(compute)
        if compute.launcher and not shutil.which(compute.launcher[0]):
            raise InputError(f"--cmd {compute.launcher[0]}: no such program")
        check_tokens(setup, data, placement.job_options)
        model_id = f"{source.model_id} {placement.precision}"
        report = _run_and_score(plan, model_id, data, out.absolute(), compute.jobs, placement)
    log.info("Decoded %d utterances into %s", len(data.keys), out)
    return report


def _run_and_score(plan: Plan, model_id: str, data: DataDir, out: Path, nj: int, placement: Placement) -> str:
    setup, symbols = plan.setup, read_words(plan.setup)
    with locked(out):
        has_results = (out / "text").exists()
        jobs, waiting, run = [], [], os.urandom(4).hex()
        # Statistics that a job gathers for a speaker must not depend on the number of jobs.
        adapts = data.needs_features and (setup.cmvn is not None or setup.description.ivector_dim > 0)
        by_speaker = plan.like == "decode" and (adapts or bool(setup.online_cmvn))
        for number, keys in enumerate(data.split(nj, by_speaker=by_speaker), 1):
            tables = data.subset(keys)
            jobs.append(job := Job(out, number, keys, fingerprint(plan, model_id, tables), run, not has_results))
            if not job.collect():
                job.prepare(plan, tables, placement)
                waiting.append(job)
        if not has_results:
            clear_results(out, len(jobs))
        if len(waiting) < len(jobs):
            log.info("%d of %d jobs are already done, with the same inputs", len(jobs) - len(waiting), len(jobs))
        if waiting:
            run_jobs(waiting, placement.launcher)
        _check_jobs(jobs, out)

        with replacing_results(out, jobs) if has_results else nullcontext(out) as folder:
            transcripts = read_transcripts(jobs, symbols)
            write_map(folder / "text", transcripts.items())
            skipped = [key for key in data.keys if key not in transcripts]
            sweep = recipe_sweep(setup.beams, symbols)
            lattices = (entry for job in jobs for entry in read_gzipped(job.result))
            write_ctm(plan, data, jobs, symbols, folder, sweep.watch(lattices) if data.references else lattices)
            report = "" if skipped else write_wer(setup, data, jobs, transcripts, sweep, symbols, folder)
        if skipped:
            raise _incomplete(skipped, out, f"the warnings in {out / 'log'} say why")
        return report


def _check_jobs(jobs: Sequence[Job], out: Path) -> None:
    if not (failed := [job for job in jobs if not job.collect()]):
        return
    for job in failed:
        path = log_path(out, job.number)
        reason = first_error(to_text(path.read_bytes())) if path.exists() else "it never started"
        log.error("Job %d failed, see %s: %s", job.number, path, reason)
    keys = [key for job in failed for key in job.keys]
    raise _incomplete(keys, out, f"{len(failed)} of {len(jobs)} jobs failed")


def _incomplete(keys: Sequence[str], out: Path, reason: str) -> BridgeError:
    write_lines(out / "skipped", keys)
    return BridgeError(f"{len(keys)} utterances were not decoded ({reason}): {' '.join(keys)}")
