"""A server serves only a system that works, admits what it can follow, and keeps a caller who pauses."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile

from bridge.api import BridgeError, Client, Recognizer
from bridge.errors import OverloadError
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.server.live_load import LiveLoad, SpeechCost

from encoded import save
from speech_systems import DEMO_MODEL, NO_KALDI, RATE, SYSTEM, WAVS, add_rescoring, copy_demo, samples
from support import bridge, refused, running, server, shell, wait_for

SERVED = [SYSTEM / "exp", DEMO_MODEL[1]]
HALVED = "truncate -s $(($(stat -c %s {0}) / 2)) {0}"


def status(client):
    return client.servers[0].stub.Status(pb.StatusRequest())


def test_a_server_does_not_start_with_a_cut_graph():
    copy_demo()
    shell(HALVED.format("model/graph/HCLG.fst"))
    assert "HCLG.fst: the data is cut short" in refused("serve", "model", "--listen=unix:s", timeout=60)
    Path("model/mfcc.conf").unlink()  # a recipe's jobs want only its scores
    with server("model") as served:
        assert "model" in bridge("status", f"--server={served.address}").stdout


@pytest.mark.parametrize("name", ["words.txt", "phones/word_boundary.int"])
def test_a_half_copied_list_is_not_swapped_in(name):
    copy_demo()
    with server("model") as served, Client(served.address) as client:
        before = client.recognizer().transcribe(WAVS[0])
        lines = (path := Path("model/graph", name)).read_text().splitlines(keepends=True)
        path.write_text("".join(lines[:-10]))
        served.send_signal(signal.SIGHUP)
        wait_for(lambda: (usage := status(client).models[0].usage).reloads + usage.failed_reloads)
        assert name in status(client).models[0].usage.reload_error
        assert client.recognizer().transcribe(WAVS[0]) == before


def test_rescoring_needs_no_kaldi_and_outlives_its_files():
    add_rescoring(copy_demo())
    with server("model", env=os.environ | NO_KALDI) as served, Client(served.address) as client:
        before = client.recognizer().transcribe(WAVS[0], nbest=3)
        for path in Path("model/rescore").iterdir():
            path.write_bytes(b"")
        assert client.recognizer().transcribe(WAVS[0], nbest=3) == before


def test_a_source_that_pauses_gets_its_words_and_may_go_on():
    code = "import bridge.server.admission as a; a.STALL_SECONDS = 5; from bridge.cli.main import main; main()"
    command, waiting = [sys.executable, "-c", code, "serve", *SERVED, "--listen=unix:s"], queue.SimpleQueue()
    with Recognizer(SYSTEM / "exp", SYSTEM / "graph") as local:
        *_, expected = local.stream([audio := samples(WAVS[3])], RATE)
    with running(*command, stdout=subprocess.PIPE) as process, Client("unix:s", wait=60) as client:
        process.stdout.readline()
        waiting.put(pb.LiveRequest(config=pb.LiveConfig(sample_rate=RATE)))
        call = client.servers[0].stub.RecognizeStream(iter(waiting.get, None))
        finals = (reply.transcript for reply in call if reply.transcript.final)
        for start in (0, len(audio) / RATE):
            waiting.put(pb.LiveRequest(audio=audio.tobytes()))
            heard = next(finals)
            assert heard.text == expected.text
            assert heard.words[-1].start == pytest.approx(start + expected.words[-1].start, abs=0.03)
            threading.Event().wait(4 * (not start))
        waiting.put(None)
        assert list(finals) == []


def test_a_stream_that_never_says_what_it_wants_is_ended():
    code = "import bridge.server.admission as a; a.STALL_SECONDS = 1; from bridge.cli.main import main; main()"
    command, never = [sys.executable, "-c", code, "serve", *SERVED, "--listen=unix:s"], queue.SimpleQueue()
    with running(*command, stdout=subprocess.PIPE) as process, Client("unix:s", wait=60) as client:
        process.stdout.readline()
        assert client.servers[0].stub.RecognizeStream(iter(never.get, None)).code().name == "CANCELLED"
        never.put(None)


def test_a_muted_stream_does_not_make_others_seem_free():
    waiting = queue.SimpleQueue()

    def silent():
        yield pb.LiveRequest(config=pb.LiveConfig(sample_rate=RATE))
        waiting.get()

    with server(*SERVED, "--threads=1") as served, Client(served.address) as client:
        assert not list(client.recognizer().stream([bytes(2 * RATE * 3000)], RATE))
        calls = [client.servers[0].stub.RecognizeStream(silent()) for _ in range(300)]
        wait_for(lambda: (now := status(client)).live_streams + now.errors["RESOURCE_EXHAUSTED"] == len(calls))
        assert 0 < status(client).live_streams < 200
        for _ in calls:
            waiting.put(None)


def test_streams_are_admitted_by_their_own_models_cost():

    load, small, large = LiveLoad(cores=1.5, most_streams=0), SpeechCost(1), SpeechCost(1)
    small.count(300, 300 * 0.046)
    large.count(300, 300 * 0.476)
    with contextlib.ExitStack() as stack:
        stack.enter_context(load.admit(large))
        with pytest.raises(OverloadError):  # noqa: PT012
            for _ in range(100):
                stack.enter_context(load.admit(small))
        assert load.streams == 1 + 14
    assert load.streams == 0


@pytest.mark.parametrize(
    ("group", "mount", "files"),
    [
        (
            "0::/pod/app",
            "/ /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
            {"pod/app/cpu.max": "max 9", "pod/cpu.max": "5 10"},
        ),
        ("0::/", "/ /sys/fs/cgroup rw shared:1 - cgroup2 cgroup2 rw", {"cpu.max": "50000 100000"}),
        (
            "3:cpu,cpuacct:/docker/1f",
            "/docker/1f /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu,cpuacct",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_containers_quota_limits_the_cores(group, mount, files):
    from bridge.model.cores import core_share

    save({"proc/self/cgroup": f"{group}\n".encode(), "proc/self/mountinfo": f"36 27 0:32 {mount}\n".encode()})
    assert core_share(Path()) == len(os.sched_getaffinity(0))
    save({f"sys/fs/cgroup/{name}": f"{text}\n".encode() for name, text in files.items()})
    assert core_share(Path()) == 0.5


def test_a_short_file_does_not_wait_for_long_ones_and_one_too_long_is_refused_unheard():
    speech = np.concatenate([samples(path) for path in WAVS])
    soundfile.write("long.wav", np.tile(speech, 12), RATE)
    soundfile.write("longer.flac", np.tile(speech, 30), RATE)
    with (
        server(*SERVED, "--max-seconds=1500") as served,
        Client(served.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        recognizer = client.recognizer()
        with pytest.raises(BridgeError, match="over 1500 s"):
            recognizer.transcribe("longer.flac")
        assert status(client).audio_seconds == 0
        long = [pool.submit(recognizer.transcribe, "long.wav") for _ in range(status(client).threads)]
        wait_for(lambda: status(client).open_streams == len(long) and status(client).audio_seconds > 50)
        assert recognizer.transcribe(WAVS[0]).words
        assert status(client).audio_seconds < 12 * len(speech) / RATE
        served.kill()


def test_a_large_host_admits_no_more_streams_than_one_process_can_follow():
    load, cost = LiveLoad(cores=64, most_streams=0), SpeechCost(0.07)
    with contextlib.ExitStack() as streams, pytest.raises(OverloadError, match="its 19 live streams"):  # noqa: PT012
        for _ in range(100):
            streams.enter_context(load.admit(cost))
