"""Convert arrays and options to messages, and back."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from bridge.errors import InputError, error_context
from bridge.forward.profile import Profile
from bridge.forward.request import Matrix, Options, Output, Utterance
from bridge.kaldi.text import to_bytes, to_text
from bridge.rpc.generated import kaldi_bridge_pb2 as pb
from bridge.rpc.model_key import ModelKey
from bridge.rpc.shared_memory import SLOT_BYTES, Sender
from bridge.rpc.transport import BLOCK_BYTES, MAX_KEY_BYTES, MAX_MESSAGE_BYTES, MAX_UTTERANCE_BYTES

Response = TypeVar("Response", pb.StreamResponse, pb.LiveResponse)

# For less than this, a message is as quick as a slot.
_LEAST_SHARED_BYTES = 1 << 16


def encode_setup(model: ModelKey, options: Options) -> pb.Setup:
    """The first message of a call. Its fields have the names of the options."""
    fields: dict[str, Any] = vars(options) | {
        "log_priors": () if options.log_priors is None else options.log_priors.tolist()
    }
    fields["frame_subsampling_factor"] = options.frame_subsampling_factor or None
    return pb.Setup(model_name=model.name, model_id=model.id, precision=model.precision, **fields)


def decode_options(setup: pb.Setup) -> Options:
    """The inverse of `encode_setup`."""
    given = {field.name: value for field, value in setup.ListFields() if field.name in Options.__dataclass_fields__}
    if setup.log_priors:
        given["log_priors"] = np.array(setup.log_priors, np.float32)
    return Options(**given)


def encode_profile(profile: Profile) -> pb.Profile:
    """A profile as a message, whose fields have the same names."""
    return pb.Profile(**vars(profile))


def decode_profile(message: pb.Profile) -> Profile:
    """The inverse of `encode_profile`."""
    return Profile(**{field.name: value for field, value in message.ListFields()})


def encode_matrix(matrix: Matrix) -> pb.Matrix:
    """A whole matrix as a message."""
    return pb.Matrix(rows=len(matrix), cols=matrix.shape[1], data=matrix.astype("<f4", copy=False).tobytes())


def decode_matrix(message: pb.Matrix) -> Matrix:
    """A read-only view of the message's data."""
    data = message.data
    if len(data) != message.rows * message.cols * 4 or (message.rows and not message.cols):
        raise InputError(f"expected {message.rows}x{message.cols} float32 values, got {len(data)} bytes")
    return np.frombuffer(data, "<f4").reshape(message.rows, message.cols)


def decode_ivectors(message: pb.Block | pb.ForwardRequest) -> Matrix | None:
    """The i-vectors, if the message has any."""
    return decode_matrix(message.ivectors) if message.HasField("ivectors") else None


def check_size(key: str, shape: tuple[int, ...], ivectors: Matrix | None) -> None:
    """Refuse an utterance that breaks a limit of the service. Both ends do."""
    with error_context(f"utterance {key[:200]}"):
        if len(shape) != 2:
            raise InputError(f"expected [T, D] features, got shape {shape}")
        if ivectors is not None and ivectors.ndim != 2:
            raise InputError(f"expected [K, I] i-vectors, got shape {ivectors.shape}")
        if len(to_bytes(key)) > MAX_KEY_BYTES:
            raise InputError(f"expected a key of at most {MAX_KEY_BYTES} bytes")
        if shape[0] * shape[1] * 4 > MAX_UTTERANCE_BYTES or shape[1] * 4 > BLOCK_BYTES:
            limits = f"at most {MAX_UTTERANCE_BYTES} bytes, and {BLOCK_BYTES} a frame"
            raise InputError(f"it has {shape[0]}x{shape[1]} values: expected {limits}")
        if ivectors is not None and ivectors.size * 4 > (limit := MAX_MESSAGE_BYTES - 2 * BLOCK_BYTES):
            raise InputError(f"it has {ivectors.size} i-vector values: expected at most {limit} bytes")


def encode_utterance(utterance: Utterance) -> Iterator[pb.Block]:
    """An utterance as blocks that fit gRPC's default message size."""
    matrix, ivectors = utterance.features, utterance.ivectors
    step = BLOCK_BYTES // max(4 * matrix.shape[1], 1)
    yield pb.Block(
        key=to_bytes(utterance.key),
        total_rows=len(matrix),
        rows=encode_matrix(matrix[:step]),
        ivectors=None if ivectors is None else encode_matrix(ivectors),
        sample_rate=utterance.sample_rate,
    )
    for start in range(step, len(matrix), step):
        yield pb.Block(rows=encode_matrix(matrix[start : start + step]))


def decode_utterance(first: pb.Block, rest: Iterator[pb.Block]) -> Utterance:
    """The inverse of `encode_utterance`. `check_size` must have passed."""
    key = to_text(first.key)
    with error_context(f"utterance {key}"):
        # Pages are committed only as rows arrive.
        matrix = np.empty((first.total_rows, first.rows.cols), np.float32)
        filled = _fill(matrix, 0, first)
        while filled < len(matrix):
            if (block := next(rest, None)) is None:
                raise InputError(f"the stream ended after {filled} of {len(matrix)} rows")
            filled = _fill(matrix, filled, block)
        return Utterance(key, matrix, decode_ivectors(first), first.sample_rate)


def _fill(matrix: Matrix, start: int, block: pb.Block) -> int:
    rows = decode_matrix(block.rows)
    if rows.shape[1] != matrix.shape[1] or start + len(rows) > len(matrix):
        raise InputError(f"a block of {rows.shape} at row {start} does not fit a matrix of {matrix.shape}")
    matrix[start : start + len(rows)] = rows
    return start + len(rows)


def encode_output(output: Output, sender: Sender | None) -> Iterator[pb.StreamResponse]:
    """A result as blocks, whose rows are in shared memory where that pays."""
    total, columns = output.shape
    if 4 * columns > SLOT_BYTES or 4 * total * columns < _LEAST_SHARED_BYTES:
        sender = None
    key, step = to_bytes(output.key), min(max(BLOCK_BYTES // (4 * columns), 1), total)
    take = functools.partial(sender.take, columns) if sender else lambda: np.empty((step, columns), np.float32)
    for rows in _refilled(output.blocks, take):
        response = pb.StreamResponse()
        block = response.block
        block.key, block.total_rows, block.is_shared = key, total, sender is not None
        block.rows.rows, block.rows.cols = rows.shape
        if not sender:
            block.rows.data = rows.tobytes()
        yield response


def introduced(responses: Iterator[Response], model: pb.Model) -> Iterator[Response]:
    """`responses`, of which the first says which model gives them."""
    for first in responses:
        first.model.CopyFrom(model)
        yield first
        yield from responses


def _refilled(blocks: Iterable[Matrix], take: Callable[[], Matrix]) -> Iterator[Matrix]:
    """The same rows, copied into buffers from `take`, each given as soon as it is full."""
    buffer, used = None, 0
    for block in blocks:
        while len(block):
            buffer = take() if buffer is None else buffer
            count = min(len(block), len(buffer) - used)
            buffer[used : used + count], block, used = block[:count], block[count:], used + count
            if used == len(buffer):
                yield buffer
                buffer, used = None, 0
    if buffer is not None:
        yield buffer[:used]
