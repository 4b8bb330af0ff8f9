from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.dropin.options import NnetForwardOptions
from bridge.errors import InputError
from bridge.kaldi.options import parse_arguments

from support import bridge, run


def parse(*words):
    return parse_arguments(NnetForwardOptions, words)


@pytest.mark.parametrize(
    "word",
    [
        *(f"--apply-log{value}" for value in ("", "=true", "=T", "=1", "=FALSE", "=f", "=0", "=", "=yes")),
        *("--APPLY_LOG", "--apply", "--prior-scale", "--prior-scale=", "--prior-scale=1e-1", "--prior-scale=x"),
        *("--feature-transform=", "--feature-transform", "--verbose=1.5", "--=1"),
    ],
)
def test_we_accept_what_kaldi_accepts(word):
    kaldi_accepts = "ERROR" not in run("nnet-forward", word, check=False).stderr
    if kaldi_accepts:
        assert parse(word)[1] == []
    else:
        with pytest.raises(InputError, match="Invalid option"):
            parse(word)


def test_options_end_at_the_first_positional_or_two_dashes():
    assert parse("a", "--apply-log") == (NnetForwardOptions(), ["a", "--apply-log"])
    assert parse("--apply-log", "--", "--a") == (NnetForwardOptions(apply_log=True), ["--a"])


@given(st.lists(st.sampled_from(["true", "T", "1", "False", "f", "0"]), min_size=1), st.text("ab=-# ", max_size=6))
def test_the_last_occurrence_wins(values, text):
    options, _ = parse(*(f"--No_Softmax={value}" for value in values), f"--feature-transform={text}")
    assert options.no_softmax == (values[-1][0] in "tT1")
    assert options.feature_transform == text.strip()


def test_the_command_line_beats_config_files():
    Path("a").write_bytes("# priors\r\n--prior-scale=2 # two\r\n\r\n--prior-floor=3\r\n".encode("utf-8-sig"))
    Path("b").write_text("--prior-floor=4\n--apply-log")
    options, _ = parse("--prior-scale=5", "--config=a", "--config=b")
    assert (options.prior_scale, options.prior_floor, options.apply_log) == (5, 4, True)


def test_a_bad_config_line_is_named():
    Path("a").write_text("\nbeam=13\n")
    with pytest.raises(InputError, match="a: line 2: expected --name=value"):
        parse("--config=a")


def test_help_lists_every_option_of_kaldis():
    names = {line.split()[0] for line in run("nnet-forward", "--help").stderr.splitlines() if line[:4] == "  --"}
    assert len(names) > 10
    assert names <= set(bridge("nnet-forward", "--help").stderr.split())
