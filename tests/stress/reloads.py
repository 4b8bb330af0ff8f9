"""`reloads.py MODEL AUDIO [serve's options]`: reload a published model 100 times under load, and watch for leaks."""

import os
import re
import shutil
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import soundfile

from bridge.api import Client

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import server, wait_for

RELOADS, SETTLED = 100, 20
model, audio, *options = sys.argv[1:]
samples, rate = soundfile.read(audio, dtype="int16")
is_done = threading.Event()


def keep_calling(call):
    count, expected = 0, call()
    while not is_done.is_set():
        assert call() == expected
        count += 1
    return count


def usage(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    memory, threads = (int(re.search(rf"{name}:\s+(\d+)", status)[1]) for name in ("RssAnon", "Threads"))
    return memory // 1024, threads, len(os.listdir(f"/proc/{pid}/fd"))


with tempfile.TemporaryDirectory() as scratch:
    folder = Path(shutil.copytree(model, f"{scratch}/model"))
    with (
        server(f"m={folder}", *options, "--workers=1") as served,
        Client(served.address) as client,
        ThreadPoolExecutor(2) as pool,
    ):
        recognizer, seen = client.recognizer(name="m"), []
        calls = [lambda: recognizer.transcribe(audio), lambda: list(recognizer.stream([samples], rate))]
        load = [pool.submit(keep_calling, call) for call in calls]
        for count in range(1, RELOADS + 1):
            next(folder.rglob("final.mdl")).touch()
            served.send_signal(signal.SIGHUP)
            wait_for(lambda count=count: client.model(name="m").info.usage.reloads == count)
            seen.append(usage(served.pid))
        is_done.set()
        print(f"{sum(future.result() for future in load)} calls, none failed")
early, late = ([*map(min, zip(*part, strict=True))] for part in (seen[SETTLED : 2 * SETTLED], seen[-SETTLED:]))
print(f"the least MB, threads and open files: {early} early, {late} late")
assert late[0] < 1.1 * early[0]
assert late[2] <= early[2] + 4
