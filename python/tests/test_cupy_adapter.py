"""The allocator that CuPy gets, over the real pool and a fake driver."""

import pytest


def test_stats_follow_the_arrays_on_each_device(check):
    check("""
        first = cupy.alloc(8 * MIB)
        cupy.device = 1
        second = cupy.alloc(MIB)
        assert (second.mem.device_id, second.mem.size) == (1, MIB)
        assert snugmem.stats() == snugmem.stats(1) == snugmem.stats("cuda:1")
        assert (snugmem.stats(0).live_bytes, snugmem.stats(1).live_bytes) == (8 * MIB, MIB)
        del first
        stats = snugmem.stats(0)
        assert (stats.live_bytes, stats.peak_live_bytes) == (0, 8 * MIB)
        assert stats.peak_held_bytes >= 8 * MIB
    """)


@pytest.mark.parametrize("device", ["-1", "'cpu'", "1.0", "True"])
def test_stats_refuse_what_is_no_gpu(machine, device):
    result = machine.script(f"import snugmem; snugmem.stats({device})", status=1)
    assert f"invalid value {device} for device" in result.stderr


def test_an_empty_array_opens_no_gpu(check):
    check("""
        assert cupy.alloc(0).mem.size == 0
        assert "libcuda" not in open("/proc/self/maps").read()
    """)


def test_the_page_size_has_three_spellings(check):
    code = "cupy.alloc(MIB); assert snugmem.stats().peak_held_bytes == 64 * MIB"
    check(code, "--page-size", "64MiB", SNUGMEM_PAGE_SIZE="4MiB")
    check(code, SNUGMEM_PAGE_SIZE="64m")
    check("snugmem.install(page_size=64 * MIB); " + code)


def test_out_of_memory_is_cupys_own_error_and_collects_first(check):
    check("""
        import gc
        gc.disable()
        cycle = [cupy.alloc(700 * MIB)]
        cycle.append(cycle)
        try:
            cupy.alloc(700 * MIB)
        except cupy.OutOfMemoryError as error:
            assert str(error.__cause__).startswith("CUDA out of memory.")
        else:
            raise SystemExit("it fitted")
        del cycle
        cupy.alloc(700 * MIB)
    """)


def test_a_stream_lives_while_it_has_arrays_and_idle_ones_are_let_go(check):
    check("""
        def allocate_on_new_stream():
            cupy.stream = cupy.Stream()
            return weakref.ref(cupy.stream), cupy.alloc(MIB)

        busy, array = allocate_on_new_stream()
        idle = [allocate_on_new_stream()[0] for _ in range(200)]
        assert sum(stream() is not None for stream in idle) <= 32
        assert busy() is not None
        del array
        assert busy() is None
        assert snugmem.stats().live_bytes == 0
    """)


@pytest.mark.parametrize("stream", ["cupy.Stream.from_external(cupy.Stream())", "cupy.Stream(2)"])
def test_external_and_per_thread_streams_are_only_borrowed(check, stream):
    check(f"""
        cupy.stream = {stream}
        borrowed, array = weakref.ref(cupy.stream), cupy.alloc(MIB)
        cupy.stream = None
        assert borrowed() is None
        del array
        assert snugmem.stats().live_bytes == 0
    """)


def test_a_graph_keeps_what_it_captured_until_a_wait_after_its_drop(check):
    check("""
        cupy.stream = cupy.Stream()
        cupy.stream.begin_capture()
        cupy.alloc(700 * MIB)
        graph = cupy.stream.end_capture()
        try:
            cupy.alloc(700 * MIB)
        except cupy.OutOfMemoryError:
            del graph
        assert (snugmem.stats().live_bytes, cupy.waits) == (700 * MIB, [])
        cupy.alloc(700 * MIB)
        assert (snugmem.stats().live_bytes, cupy.waits) == (0, [0])
    """)


def test_threads_share_streams_and_exit_quietly(check):
    check("""
        import threading
        streams = [cupy.Stream() for _ in range(40)]
        def work(rounds):
            for n in range(rounds):
                cupy.stream = streams[n % 40]
                cupy.alloc(1000)
        threads = [threading.Thread(target=work, args=(2000,)) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert snugmem.stats().live_bytes == 0
        left_at_exit = cupy.alloc(MIB)
        threading.Thread(target=work, args=(10**12,), daemon=True).start()
    """)


def test_the_c_abi_of_the_module_reaches_the_same_allocator(check):
    check("""
        import ctypes
        cupy.alloc(8 * MIB)
        assert ctypes.CDLL(snugmem._native.__file__).snugmem_framework_empty_cache() == 0
        assert snugmem.stats().held_bytes == 0
    """)
