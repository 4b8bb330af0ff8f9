"""What `import vosk` finds under `kaldi-bridge env --vosk`. An installed Vosk's `vosk.transcriber` stays in reach."""

import pkgutil

from bridge.vosk import *  # noqa: F403

__path__ = pkgutil.extend_path(__path__, __name__)  # noqa: F405
