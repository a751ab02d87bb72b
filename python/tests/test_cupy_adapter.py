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


def test_memory_stays_with_its_stream_while_another_may_read_it(check):
    check("""
        maker, reader, third = cupy.Stream(), cupy.Stream(), cupy.Stream()
        cupy.stream = maker
        array = cupy.alloc(600 * MIB)
        cupy.call("fakeSetBusy", reader.ptr, 1)
        assert cupy.call("fakeLaunch", reader.ptr, array.mem.ptr, 600 * MIB, 1, 1) == 0
        del array
        cupy.stream = third
        array = cupy.alloc(600 * MIB)
        assert cupy.call("fakeLaunch", third.ptr, array.mem.ptr, 600 * MIB, 2, 1) == 0
        assert cupy.call("fakeCheck") == 0
    """)


def test_a_stream_may_die_before_its_arrays(check):
    check("""
        arrays = []
        for _ in range(200):
            cupy.stream = cupy.Stream()
            arrays.append(cupy.alloc(MIB))
        last = weakref.ref(cupy.stream)
        cupy.stream = None
        assert last() is None
        del arrays
        assert snugmem.stats().live_bytes == 0
        cupy.get_default_memory_pool().free_all_blocks()
        assert (snugmem.stats().held_bytes, cupy.call("fakeCheck")) == (0, 0)
    """)


def test_a_graph_keeps_what_it_captured_until_its_drop(check):
    check("""
        cupy.stream = cupy.Stream()
        cupy.stream.begin_capture()
        cupy.alloc(700 * MIB)
        graph = cupy.stream.end_capture()
        assert snugmem.stats().live_bytes == 700 * MIB
        del graph
        assert snugmem.stats().live_bytes == 0
    """)


@pytest.mark.parametrize(
    "begin, end",
    [
        ("side.begin_capture()", "side.end_capture()"),
        ("cupy.runtime.streamBeginCapture(side.ptr)", "cupy.runtime.streamEndCapture(side.ptr)"),
    ],
)
def test_giving_memory_back_breaks_no_capture(check, begin, end):
    check(f"""
        side = cupy.Stream()
        kept = cupy.alloc(MIB)
        cupy.alloc(64 * MIB)
        {begin}
        cupy.get_default_memory_pool().free_all_blocks()
        try:
            snugmem.sleep()
        except RuntimeError as error:
            assert "capture" in str(error)
        else:
            raise SystemExit("it slept")
        {end}
        snugmem.sleep()
    """)


def test_a_capture_ends_with_its_stream(check):
    check("""
        cupy.alloc(MIB)
        cupy.Stream().begin_capture()
        snugmem.sleep()
    """)


def test_the_default_pool_counts_and_gives_back(check):
    check("""
        pool = cupy.get_default_memory_pool()
        assert isinstance(pool, cupy.cuda.MemoryPool) and cupy.alloc == pool.malloc
        kept = cupy.alloc(1000)
        cupy.alloc(64 * MIB)
        assert pool.used_bytes() == 1024 and pool.free_bytes() >= 64 * MIB
        del kept
        pool.free_all_blocks()
        assert pool.total_bytes() == snugmem.stats().held_bytes == 0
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
        no_pool = (ctypes.c_uint64(0), ctypes.c_uint64(0))
        assert ctypes.CDLL(snugmem._native.__file__).snugmem_runtime_empty_cache(*no_pool) == 0
        assert snugmem.stats().held_bytes == 0
    """)
