"""When a program ends: at once on a second Ctrl-C, but not while it saves because its launcher is impatient."""

import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from maekit.common.errors import STOP_SIGNALS

_LAUNCHER = "MAEKIT_LAUNCHER_ID"
_ONE_PRESS_SECONDS = 1  # the terminal and a launcher may each deliver the same Ctrl-C
_KILLED = 128 + signal.SIGKILL


def launcher_id() -> int:
    return int(os.environ.get(_LAUNCHER) or os.getppid())


def stop_signals() -> list[signal.Signals]:
    """Under `nohup`, a hang-up is none of them."""
    ignores_hang_up = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and ignores_hang_up)]


def end_on_second_interrupt() -> None:
    """A thread listens, as Python runs no handler while the main thread waits in a collective or a driver."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)

    def listen() -> None:
        first_press = None
        while True:
            if signal.SIGINT in os.read(reader, 64):
                first_press = first_press or time.monotonic()
                if time.monotonic() - first_press > _ONE_PRESS_SECONDS:
                    os._exit(128 + signal.SIGINT)

    threading.Thread(target=listen, daemon=True).start()


@contextmanager
def outliving_launcher() -> Iterator[None]:
    """Run the block outside the tree of processes that `accelerate launch` kills 5 s after a stop signal.

    This process stays behind as a relay. Enter it before torch is imported, as CUDA does not survive a fork.
    """
    if "ACCELERATE_MIXED_PRECISION" not in os.environ or "LOCAL_RANK" in os.environ:  # not its launch on one device
        yield
        return
    os.environ[_LAUNCHER] = str(os.getppid())
    relay_end, run_end = socket.socketpair()
    if child := os.fork():
        run_end.close()
        os.waitpid(child, 0)
        sys.exit(_relay(relay_end))
    relay_end.close()
    if run_id := os.fork():
        run_end.send(run_id.to_bytes(4))
        os._exit(0)

    threading.Thread(target=_stop_when_closed, args=[run_end], daemon=True).start()
    code = 1
    try:
        yield
        code = 0
    except SystemExit as ending:
        code = ending.code if isinstance(ending.code, int) else 1
        raise
    finally:
        with suppress(OSError):  # the relay has been killed
            run_end.send(bytes([code]))


def _relay(run: socket.socket) -> int:
    """Pass signals to the run until it ends, and return its exit code."""
    run_id = int.from_bytes(run.recv(4))

    def forward(number: int, _: object = None) -> None:
        with suppress(ProcessLookupError):
            os.kill(run_id, number)

    for number in stop_signals():
        signal.signal(number, forward)
    while not select.select([run], [], [], 1)[0]:
        if os.getppid() != launcher_id():
            return _KILLED
    with run.makefile("rb") as stream:
        code = stream.read()  # to the end, which is when the run's process has gone
    if not code:
        print("maekit: the run was killed, most likely for lack of memory. The same command resumes.", file=sys.stderr)
    return code[0] if code else _KILLED


def _stop_when_closed(relay: socket.socket) -> None:
    with suppress(OSError):
        relay.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)
