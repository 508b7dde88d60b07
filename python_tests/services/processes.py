"""Commands in processes of their own, as users start them."""

import contextlib
import sys
import time

import psutil


@contextlib.contextmanager
def started(*arguments, **options):
    process = psutil.Popen([sys.executable, "-m", "tvm_int8cuda", *map(str, arguments)], **options)
    try:
        yield process
    finally:
        for each in family(process, lambda _: None):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()


def wait_for(condition, process):
    deadline = time.monotonic() + 600
    while not (answer := condition()):
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return answer


def family(process, ask):
    """What `ask` says of the process and of each of its descendants that is still there."""
    answers = {}
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (*process.children(recursive=True), process):
            with contextlib.suppress(psutil.NoSuchProcess):
                answers[each] = ask(each)
    return answers


def assert_only_loopback(process):
    sockets = [s for each in family(process, psutil.Process.net_connections).values() for s in each]
    hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert {"127.0.0.1"} <= hosts <= {"127.0.0.1", "::1"}
