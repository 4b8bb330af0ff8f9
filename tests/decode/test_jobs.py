"""A decode's folder and jobs: old results stay, children end, and launchers are used rightly."""

import os
import signal
from pathlib import Path

import pytest

from ctc_systems import lay_out
from support import (
    BRIDGE,
    bridge,
    processes_in,
    refused,
    running,
    script,
    shell,
    snapshot,
    wait_for,
)

DECODE = ["decode", "--model=exp", "--graph=graph", "--data=data", "--out=out", "--lattice-beam=2"]


def results():
    return {
        path.name: path.read_bytes() for path in Path("out").glob("[!.]*") if path.is_file() and path.name != "skipped"
    }


def test_old_results_stay_until_new_ones_are_whole(few):
    bridge(*DECODE, "--nj=3")
    before = results()
    script("half.pl", 'bash "${4//JOB/1}" > "${2//JOB/1}" 2>&1')
    for launcher in ("slrum.pl", "false", "./half.pl"):
        refused(*DECODE, "--beam=14", "--nj=2", f"--cmd={launcher}")
        assert results() == before
    assert "3 of 3 jobs are already done" in bridge(*DECODE, "--nj=3").stderr
    assert results() == before
    assert not Path("out/skipped").exists()
    bridge(*DECODE, "--beam=14", "--nj=2")
    bridge(*DECODE, "--beam=14", "--nj=2", "--out=fresh")
    assert results() == {name: Path("fresh", name).read_bytes() for name in before if name != "lat.3.gz"}


@pytest.mark.parametrize("name", ["text", "ctm", "wer", "lat.7.gz", "log/decode.1.log", "jobs/1/notes"])
def test_decode_leaves_a_folder_that_is_not_its_own(few, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text("mine")
    assert "that `decode` did not make" in refused(*DECODE)
    assert snapshot("out") == {Path("out", name): b"mine"}


def enlarge_network():
    """Over the size up to which each job has its own copy. What follows a network's end is not read."""
    os.truncate("exp/final.nnet", 33 << 20)


def test_a_small_model_runs_in_the_jobs_and_a_large_one_on_a_server_that_they_share(few):
    expected = bridge(*DECODE, "--nj=2").stdout, Path("out/ctm").read_text()
    assert "in this process" in Path("out/log/decode.2.log").read_text()
    enlarge_network()
    assert (bridge(*DECODE, "--nj=2").stdout, Path("out/ctm").read_text()) == expected
    assert "on the server at unix:" in Path("out/log/decode.2.log").read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("command", ["mkgraph", "decode"])
def test_children_end_and_the_next_run_reclaims_the_files(request, tmp_path, command, number):
    if command == "decode":
        request.getfixturevalue("few")
        enlarge_network()
    arguments = DECODE if command == "decode" else ["mkgraph", *lay_out("characters")[0], "graph"]
    script(f"kaldi/bin/{'gzip' if command == 'decode' else 'fstminimizeencoded'}", "touch started; sleep 99")
    shell('ln -s "$(command -v latgen-faster-mapped)" kaldi/bin')
    with running("env", f"KALDI_PATH={tmp_path}/kaldi", BRIDGE, *arguments) as process:
        wait_for(Path("started").exists)
        opened = [Path(os.path.realpath(path)) for path in Path(f"/proc/{process.pid}/fd").iterdir()]
        folders = [path.parent for path in opened if path.name == "server.sock.lock"] + list(Path("graph").glob(".b*"))
        process.send_signal(number)
        process.wait()
    wait_for(lambda: not processes_in(tmp_path), 10)
    bridge(*arguments)
    assert folders
    assert not any(folder.exists() for folder in folders)


# As Kaldi's slurm.pl and queue.pl do, it writes one script beside the log, and the cluster reads that a moment later.
QUEUE = """
options=(); while [[ $1 == --* ]]; do options+=("$1 $2"); shift 2; done; echo "${options[*]}" >> options
range=${1#JOB=} log=$2; shift 2
q=$(dirname "$log")/q; q=${q/\\/log\\/q/\\/q}; mkdir -p "$q"
echo "echo \\$1 >> ran; ${*//JOB/\\$1} > ${log//JOB/\\$1} 2>&1; touch $q/done.$$.\\$1" > "$q/decode.sh"; sleep 1
for job in $(seq ${range/:/ }); do bash "$q/decode.sh" $job & done; wait
for job in $(seq ${range/:/ }); do [[ -e $q/done.$$.$job ]] || { echo lost $job >> ran; exit 1; }; done
"""


def test_jobs_that_are_not_neighbours_resume_through_a_queue(few):
    script("queue.pl", QUEUE)
    expected = bridge(*DECODE, "--nj=3").stdout
    for number in (1, 3):
        Path(f"out/lat.{number}.gz").unlink()
    assert bridge(*DECODE, "--nj=3", "--cmd=./queue.pl").stdout == expected
    assert sorted(Path("ran").read_text().split()) == ["1", "3"]
    assert "Done 2 utterances" in Path("out/log/decode.3.log").read_text()


def test_jobs_reserve_what_they_take(few):
    script("queue.pl", QUEUE)
    for options in ([], ["--threads=2"], ["--device=cuda"], ["--cmd=./queue.pl --gpu 1"]):
        bridge(
            *DECODE,
            "--nj=1",
            "--cmd=./queue.pl",
            *options,
            f"--out=out{len(Path('options').read_text()) if options else 0}",
            check=False,
        )
    assert Path("options").read_text().splitlines() == ["", "--num-threads 2", "--gpu 1", "--gpu 1"]
    assert "--use-gpu=no" in Path("out0/jobs/1/run.sh").read_text()


def test_a_limit_on_utterances_holds_for_a_small_model_too(few):
    assert "expected at most 0.5 s" in refused(*DECODE, "--max-seconds=0.5")
