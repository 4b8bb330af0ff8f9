"""Write a model as one ONNX file, as `kaldi-bridge import` does."""

import functools
import logging
import operator
import os
import stat
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bridge.files import replace_file
from bridge.importer.convert import convert
from bridge.model.folder import ModelFiles
from bridge.model.import_options import ImportOptions
from bridge.model.source import ModelSource, open_source
from bridge.overwrites import OutputGuard

log = logging.getLogger(__name__)


def import_file(
    model: str,
    transform: str | None,
    options: ImportOptions,
    out: Path,
    verify: Callable[[ModelSource, bytes], None] | None,
) -> None:
    """Convert a model's folder, file or pipe to an ONNX file. `verify` sees the content first, and may refuse it."""
    files, guard, is_folder = ModelFiles.find(model, transform), OutputGuard(out), os.path.isdir(model)
    guard.protect(files.network, files.transform, *files.folder.parts if files.folder else [])
    if is_folder:
        guard.protect(*(path for path in Path(model).rglob("*") if path.suffix != ".onnx"))
    with open_source(files.network, files.transform) as source:
        guard.protect(*source.network.data_files)
        factor = options.subsampling or (files.subsampling if is_folder and source.network.format == "nnet3" else 0)
        options = replace(options, subsampling=factor if factor > 1 else 0)
        given = {name: value for name, value in vars(options).items() if value}
        source = replace(source, options=replace(source.options, **given))
        content = convert(source)
        if verify:
            verify(source, content)
    # The file holds all that its sources do, so it is no more readable than they are.
    paths = [*(file.path for file in (source.network, source.transform) if file), *source.network.data_files]
    modes = (path.stat().st_mode | stat.S_IWUSR for path in paths if path)
    replace_file(out, content, functools.reduce(operator.and_, modes, 0o666))
    log.info("Imported %s as %s", source.name, out)
