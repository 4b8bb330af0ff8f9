"""Steer glibc's allocator. With another C library these do nothing."""

import ctypes


def reuse_message_memory() -> None:
    """Stop glibc from giving each block's memory back to the kernel, whose page faults halve gRPC's speed.

    This affects the whole process, so the commands call it and the Python API does not.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for trim_or_mmap_threshold in (-1, -3):
            mallopt(trim_or_mmap_threshold, 32 << 20)


def release_free_memory() -> None:
    """Give freed memory back to the kernel. Loading a model leaves more of it than the model takes."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
