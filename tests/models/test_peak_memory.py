import mmap
import time

import psutil

from bench.models.peak_memory import SAMPLE_SECONDS, PeakMemory

SIZE = 200 * 2**20


def hold_for_a_moment(until):
    with mmap.mmap(-1, SIZE) as block:  # Unlike the heap, a mapping is always given back.
        block[:: mmap.PAGESIZE] = b"x" * (SIZE // mmap.PAGESIZE)
        until()


def test_the_peak_counts_memory_that_was_freed_again_and_none_from_before_or_after():
    memory = PeakMemory("cpu")
    hold_for_a_moment(lambda: None)
    assert memory.bytes is None

    before = psutil.Process().memory_info().rss
    memory.start()
    assert memory.bytes < before + SIZE / 2
    hold_for_a_moment(lambda: time.sleep(20 * SAMPLE_SECONDS))
    memory.stop()
    peak = memory.bytes
    assert before + 0.9 * SIZE < peak < before + 1.5 * SIZE

    hold_for_a_moment(lambda: hold_for_a_moment(lambda: memory.bytes))
    assert memory.bytes == peak
