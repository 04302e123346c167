"""A slow or overloaded machine is no hang, and a crash dumps no core."""

import pytest

TINY = {"q_len": 1, "head_dim": 1}
# With a time-out of 0.1 s, the first hang is called after 0.4 s.
DELAYS = {
    "slow": "time.sleep(0.15)",
    "stopped": """
        if not os.fork():
            os.kill(os.getppid(), signal.SIGSTOP)
            time.sleep(0.8)
            os.kill(os.getppid(), signal.SIGCONT)
            os._exit(0)
        os.wait()""",
    # Its rivals are no children of its own, and get most of its core for a second.
    "crowded": """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        end = time.monotonic() + 1
        if not os.fork():
            if not os.fork():
                while time.monotonic() < end: pass
            os._exit(0)
        os.wait()
        os.nice(15)
        while time.monotonic() < end: pass""",
}


@pytest.mark.parametrize("delay", DELAYS)
def test_a_kernel_that_is_held_up_does_not_hang(bench, delay):
    source = f"""
    import signal
    @declare()
    def f(q, k, v):
        {DELAYS[delay]}
        return v
    """
    assert bench.replay(bench.write(source), "--timeout=0.1s", "--no-shrink", **TINY).passed()["cases"] == 1


@pytest.mark.parametrize("forever", ["time.sleep(1000)", "while True: pass", "os.kill(os.getpid(), 19)"])
def test_a_real_hang_stays_a_finding(bench, forever):
    kernel = bench.write(f"@declare()\ndef f(q, k, v):\n    {forever}")
    assert bench.replay(kernel, "--timeout=0.02s", "--no-shrink", **TINY).finding["kind"] == "hang"


def test_a_worker_has_the_one_core_limit_that_a_piped_handler_obeys_or_is_not_dumpable(bench):
    source = """
        import ctypes, resource
        @declare()
        def f(q, k, v):
            assert resource.getrlimit(resource.RLIMIT_CORE) == (1, 1) or ctypes.CDLL(None).prctl(3) == 0
            return v
    """
    assert bench.replay(bench.write(source), **TINY).passed()["cases"] == 1
