"""Where the results of `transcribe` go, what they are called, and how subtitles are laid out."""

import json
import os
import re
import shutil
import signal
import subprocess
import unicodedata
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from bridge.kaldi.text import read_map

from encoded import encode, save
from speech_systems import DEMO_MODEL, RATE, SYSTEM, WAVS, samples, transcribe
from support import BRIDGE, bridge, onnx_model, refused, running, server, snapshot

TRANSCRIBE = ["transcribe", *DEMO_MODEL]


def read_cues(text):
    """Each cue's start, end and lines."""

    def seconds(clock):
        return sum(float(part) * 60**power for power, part in enumerate(reversed(clock.replace(",", ".").split(":"))))

    found = re.findall(r"^(\S+) --> (\S+)\n((?:.+\n)+)", text, re.MULTILINE)
    return [(seconds(start), seconds(end), lines.splitlines()) for start, end, lines in found]


def with_words(spell):
    """The arguments for the demo's system, with each word spelled anew."""
    shutil.copytree(SYSTEM / "graph", "graph")
    Path("graph/words.txt").write_text(
        "".join(f"{spell(w, int(n))} {n}\n" for w, n in read_map("graph/words.txt").items())
    )
    return ["transcribe", DEMO_MODEL[0], "--graph=graph"]


def written(folder):
    return {str(path.relative_to(folder)): path.stat().st_ino for path in Path(folder).rglob("[!.]*") if path.is_file()}


def test_a_folder_of_recordings_becomes_a_folder_of_subtitles():
    a, b, c = (samples(path) for path in WAVS[:3])
    names = save(
        {
            "in/a.M4A": encode(a, "ipod", "aac", 44100),
            "in/mon/call.v2.webm": encode(b, "webm", "libopus", 48000),
            "in/tue/deep/call.mp3": encode(c, "mp3", "mp3", 44100),
        }
    )
    save({"in/notes.txt": b"no audio", "in/._a.M4A": b"from macOS"})
    Path("in/tue/circle").symlink_to("..")
    assert "--output-dir" in refused(*TRANSCRIBE, "--format=srt", *names[:2])
    done = bridge(*TRANSCRIBE, "in", "--format=srt", "--output-dir=out", "--quiet")
    assert (done.stdout, done.stderr) == ("", "")
    assert sorted(written("out")) == ["a.srt", "mon/call.v2.srt", "tue/deep/call.srt"]
    assert Path("out/tue/deep/call.srt").read_text() == bridge(*TRANSCRIBE, "--format=srt", names[2]).stdout != ""
    Path("empty").mkdir()
    assert "empty: expected audio files" in refused(*TRANSCRIBE, "empty")


def test_a_rerun_does_only_what_is_missing_or_out_of_date():
    save({f"in/{name}.wav": path.read_bytes() for name, path in zip("abc", WAVS, strict=False)})
    shutil.copytree(SYSTEM / "graph", "graph")

    def redone(*options):
        before = written("out")
        kept = [Path("out", name).open() for name in before]  # noqa: SIM115  (so that no inode is used again)
        bridge("transcribe", DEMO_MODEL[0], "--graph=graph", "in", "--output-dir=out", *options)
        for file in kept:
            file.close()
        return "".join(sorted(name[0] for name, inode in written("out").items() if before.get(name) != inode))

    assert (redone(), redone(), redone("--threads=1")) == ("abc", "", "")
    Path("out/a.txt").unlink()
    shutil.copy(WAVS[5], "in/b.wav")
    os.utime("in/b.wav", (0, 0))
    assert redone() == "ab"
    assert Path("out/b.txt").read_text() == bridge(*TRANSCRIBE, "in/b.wav").stdout
    assert redone("--beam=12") == "abc"
    Path("graph/words.txt").touch()
    assert redone("--beam=12") == "abc"


def test_what_a_person_wrote_in_the_output_folder_is_kept():
    save({"a.wav": WAVS[0].read_bytes(), "b.wav": WAVS[1].read_bytes(), "b.txt": b"my own transcript"})
    command = [*TRANSCRIBE, "a.wav", "b.wav", "--output-dir=."]
    assert "b.txt was not written by transcribe" in refused(*command)
    assert Path("b.txt").read_text() == "my own transcript"
    Path("b.txt").unlink()
    result = Path("a.txt").read_bytes()
    Path("a.txt").write_text("corrected")
    bridge(*command)
    assert Path("a.txt").read_text() == "corrected"
    Path("a.wav").touch()
    assert "has been edited" in bridge(*command).stderr
    assert Path("a.txt").read_bytes() == result
    assert b"corrected" in snapshot(".").values()
    Path("a.wav").write_bytes(WAVS[0].read_bytes()[:9000])
    refused(*command)
    assert Path("a.txt").read_bytes() == result


def test_files_of_one_name_get_distinct_keys_and_any_name_gives_valid_json():
    names = ["mon/call.wav", "tue/call.wav", "tue/a.wav", "tue/a.flac", "tue/b.wav", os.fsdecode(b"caf\xe9.wav")]
    save(dict.fromkeys(names, WAVS[0].read_bytes()))
    output = os.fsencode(bridge(*TRANSCRIBE, "--format=json", *names).stdout).decode("utf-8")
    keys = [json.loads(line)["key"] for line in output.splitlines()]
    assert keys == ["mon/call", "tue/call", "a.wav", "a.flac", "b", "caf\\xe9"]


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_the_channels_of_a_call_are_in_time_order_and_labelled(form):
    first, second, third = (np.resize(np.append(samples(path), np.zeros(40000)), 40000) for path in WAVS[:3])
    sides = np.concatenate([first, 0 * second, third]), np.concatenate([0 * first, second, 0 * third])
    soundfile.write("call.wav", np.stack(sides, axis=1).astype(np.int16), RATE)
    cues = read_cues(bridge(*TRANSCRIBE, "--split-channels", f"--format={form}", "call.wav").stdout)
    assert [(start // 5, lines[0][:10]) for start, _, lines in cues] == [
        (0, "Channel 1:"),
        (1, "Channel 2:"),
        (2, "Channel 1:"),
    ]


def test_a_player_shows_odd_words_as_they_are():
    odd = dict(zip(transcribe(*DEMO_MODEL, WAVS[0])[0]["text"].split(), ["AT&T", "<unk>", "<i>", "&lt;"], strict=False))
    Path("a.srt").write_text(bridge(*with_words(lambda word, _: odd.get(word, word)), "--format=srt", WAVS[0]).stdout)
    with av.open("a.srt") as subtitles:
        (shown,) = (cue.dialogue for packet in subtitles.demux() if packet.size for cue in packet.decode())
    assert shown.decode().replace("\u200b", "").split()[:4] == list(odd.values())


def test_chinese_subtitles_have_no_spaces_and_lines_of_42_columns():
    soundfile.write("long.wav", np.concatenate([samples(path) for path in WAVS[:8]]), RATE)
    command = with_words(lambda _, number: chr(0x4E00 + number) * 2 + "の")
    lines = [line for *_, lines in read_cues(bridge(*command, "--format=srt", "long.wav").stdout) for line in lines]
    assert "".join(lines) == "".join(bridge(*command, "long.wav").stdout.split()[1:])
    assert max(sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) for line in lines) == 42


def say(tokens, said):
    """The arguments for a CTC model with no graph, and a recording in which it hears each of `said` for 20 ms."""
    graph = f"""(float[B,N] input_values) => (float[B,T,{len(tokens)}] y) {{
        wide = Unsqueeze(input_values, axis)
        mean = AveragePool<kernel_shape=[320], strides=[320]>(wide)
        frames = Transpose<perm=[0,2,1]>(mean)
        off = Sub(frames, levels)  distance = Abs(off)  y = Mul(distance, scale) }}"""
    levels = np.arange(len(tokens), dtype=np.float32) / 20
    Path("model").mkdir()
    onnx_model("exported.onnx", graph, axis=[1], levels=levels, scale=np.float32(-99))
    bridge("import", "exported.onnx", "model/model.onnx", "--sample-rate=16000", "--waveform-scale=unit")
    Path("model/tokens.txt").write_text("".join(f"{token} {column}\n" for column, token in enumerate(tokens)))
    columns = [0] * 10 + [column for token in said for column in (tokens.index(token), 0)] + [0] * 10
    soundfile.write("u.wav", np.repeat(levels[columns], 320) + 0.01 * np.sin(np.arange(320 * len(columns))), 16000)
    return ["transcribe", "--model=model", "u.wav"]


def test_a_short_word_alone_is_shown_long_enough_to_read_and_a_long_one_is_broken():
    command = say(["<blk>", "▁a", "▁好", "好"], ["▁a", *["<blk>"] * 20, "▁好", *["好"] * 59])
    short, *others = read_cues(bridge(*command, "--format=srt").stdout)
    assert (short[2], short[1]) == (["a"], others[0][0])
    assert short[1] - short[0] > 0.7
    assert [list(map(len, lines)) for *_, lines in others] == [[21, 21], [18]]
    assert others[1][1] - others[1][0] == pytest.approx(1)


@pytest.mark.parametrize(
    ("blank", "said", "text"),
    [
        ("<blk>", "你 好 <0xE9> <0x91> <0xAB>", "你好鑫"),
        ("<eps>", "▁ca f <0xC3> <0xA9> ▁ok", "café ok"),
        ("<blk>", "▁Ƌţ Ņ ▁ƌŋţ ▁OK", "你好 OK"),
        ("<pad>", "Ġcaf Ã © Ġä½ ł å¥½", "café 你好"),
    ],
)
def test_tokens_that_stand_for_bytes_give_text_greedily_and_through_a_graph(blank, said, text):
    command = say([blank, *dict.fromkeys(said.split())], said.split())
    assert bridge(*command).stdout == f"u {text}\n"
    unigrams = [f"-1 {word}\n" for word in ["<s>", "</s>", *text.split()]]
    Path("lm.arpa").write_text(f"\\data\\\nngram 1={len(unigrams)}\n\n\\1-grams:\n{''.join(unigrams)}\n\\end\\\n")
    bridge("mkgraph", "--tokens=model/tokens.txt", "--lm=lm.arpa", "graph")
    assert bridge(*command, "--graph=graph").stdout == f"u {text}\n"


@pytest.mark.parametrize(("number", "is_served"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_ends_a_live_stream_with_its_last_utterance(number, is_served):
    Path("raw").write_bytes(pcm := samples(WAVS[3]).tobytes())
    live = ["--live", f"--rate={RATE}", "--format=json"]
    expected = transcribe(*DEMO_MODEL, *live[:2], "raw")[-1]["words"]
    with server(SYSTEM / "exp", DEMO_MODEL[1]) as served:
        command = [BRIDGE, "transcribe", *([f"--server={served.address}"] if is_served else DEMO_MODEL), *live, "-"]
        usual = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (a background job ignores it)
        with running(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=usual) as process:
            os.write(process.stdin.fileno(), pcm)
            assert not json.loads(process.stdout.readline())["final"]
            process.send_signal(number)
            last = json.loads(process.stdout.readlines()[-1])
            assert (last["final"], last["words"], process.wait()) == (True, expected, 128 + number)
