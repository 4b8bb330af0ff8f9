"""Arrays and options as messages, and back."""

from collections.abc import Iterable, Iterator

import numpy as np

from bridge.engine.request import Matrix, Options
from bridge.errors import InputError, naming
from bridge.kaldi.text import to_bytes, to_text
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.transport import BLOCK_BYTES


def encode_setup(model_id: str, options: Options) -> pb.Setup:
    """The first message of a call."""
    return pb.Setup(
        model_id=model_id,
        no_softmax=options.no_softmax,
        apply_log=options.apply_log,
        log_priors=None if options.log_priors is None else options.log_priors.tolist(),
    )


def decode_options(setup: pb.Setup) -> Options:
    """The inverse of `encode_setup`."""
    return Options(
        no_softmax=setup.no_softmax,
        apply_log=setup.apply_log,
        log_priors=np.array(setup.log_priors, np.float32) if setup.log_priors else None,
    )


def encode_matrix(matrix: Matrix) -> pb.Matrix:
    """A whole matrix."""
    return pb.Matrix(rows=len(matrix), cols=matrix.shape[1], data=matrix.astype("<f4", copy=False).tobytes())


def decode_matrix(message: pb.Matrix) -> Matrix:
    """A read-only view of the message's data."""
    data = message.data
    if len(data) != message.rows * message.cols * 4 or (message.rows and not message.cols):
        raise InputError(f"expected {message.rows}x{message.cols} float32 values, got {len(data)} bytes")
    return np.frombuffer(data, "<f4").reshape(message.rows, message.cols)


def encode_blocks(key: str, matrix: Matrix) -> Iterator[pb.Block]:
    """A matrix as blocks that fit gRPC's default message size."""
    step = max(BLOCK_BYTES // max(4 * matrix.shape[1], 1), 1)
    for start in range(0, max(len(matrix), 1), step):
        rows = encode_matrix(matrix[start : start + step])
        yield pb.Block(rows=rows) if start else pb.Block(key=to_bytes(key), total_rows=len(matrix), rows=rows)


def decode_blocks(blocks: Iterable[pb.Block], max_bytes: float) -> Iterator[tuple[str, Matrix]]:
    """The inverse of `encode_blocks`, for any number of matrices."""
    blocks = iter(blocks)
    for first in blocks:
        key, total, cols = to_text(first.key), first.total_rows, first.rows.cols
        with naming(f"utterance {key[:200]}"):
            if total * cols * 4 > max_bytes:
                raise InputError(f"it has {total}x{cols} values: expected at most {max_bytes} bytes")
            # Pages are committed only as rows arrive.
            matrix = np.empty((total, cols), np.float32)
            filled = _fill(matrix, 0, first)
            while filled < total:
                if (block := next(blocks, None)) is None:
                    raise InputError(f"the stream ended after {filled} of {total} rows")
                filled = _fill(matrix, filled, block)
        yield key, matrix


def _fill(matrix: Matrix, start: int, block: pb.Block) -> int:
    rows = decode_matrix(block.rows)
    if rows.shape[1] != matrix.shape[1] or start + len(rows) > len(matrix):
        raise InputError(f"a block of {rows.shape} at row {start} does not fit a matrix of {matrix.shape}")
    matrix[start : start + len(rows)] = rows
    return start + len(rows)
