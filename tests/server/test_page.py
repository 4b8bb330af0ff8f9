"""The page, in headless Chromium with a recording for its microphone."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from bridge.kaldi.text import read_map

from speech_systems import RATE, SYSTEM, WAVS, demo_folder, samples
from support import bridge, http_server

MARKUP = "<img/src=x/onerror=alert(1)>"
QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_speaking_dropping_a_file_hearing_a_word_and_saving_subtitles():
    first, *rest = read_map(SYSTEM / "test/text")[WAVS[3].stem].split()
    words = demo_folder("model") / "graph/words.txt"
    words.write_text(words.read_text().replace(f"\n{first} ", f"\n{MARKUP} "))
    Path("token").write_text("s3cret")
    soundfile.write("microphone.wav", np.append(samples(WAVS[3]), np.zeros(60 * RATE, np.int16)), RATE)
    microphone = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    microphone.append(f"--use-file-for-fake-audio-capture={Path('microphone.wav').absolute()}")
    expect.set_options(timeout=60_000)
    with http_server("model", "--token-file=token") as served, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET + microphone)
        page, faults, addresses = browser.new_page(viewport={"width": 360, "height": 700}), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(f"{served.url}/?token=s3cret")
        shown = page.locator("#words span")

        page.get_by_role("button", name="Speak").click()
        expect(shown.last).to_have_text(rest[-1])
        page.get_by_role("button", name="Stop").click()
        expect(page.locator("#status")).to_contain_text("words")
        shown.last.click()
        page.wait_for_function("() => player.played.length && player.paused")
        assert 0.3 < page.evaluate("player.played.start(0)") < page.evaluate("player.currentTime") < 9

        page.locator("#file").set_input_files(WAVS[3])
        expect(shown).to_have_text([MARKUP, *rest])
        expect(page.locator("#srt")).to_be_enabled()
        assert "% sure" in shown.first.get_attribute("title")
        for form in ("srt", "vtt"):
            with page.expect_download() as download:
                page.locator(f"#{form}").click()
            assert download.value.suggested_filename == f"{WAVS[3].stem}.{form}"
            assert (
                download.value.path().read_text()
                == bridge("transcribe", "--model=model", f"--format={form}", WAVS[3]).stdout
            )

        drop = """() => { const dataTransfer = new DataTransfer(); dataTransfer.items.add(new File(["x"], "<b>.mp3"));
                          document.dispatchEvent(new DragEvent("drop", {dataTransfer})); }"""
        page.evaluate(drop)
        expect(page.locator("#status.error")).to_contain_text("<b>.mp3: expected")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert not faults
        assert not page.locator("img, b").count()
        assert all(address.removeprefix("blob:").startswith(served.url) for address in addresses)
