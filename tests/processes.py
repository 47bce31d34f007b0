"""Real processes that find each other as they would under a launcher.

They are forked from a server that has done the slow imports, so they start in a fraction of a second.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["maekit.commands.demo", "maekit.pretrain.simmim", "torch._dynamo", "matplotlib.figure"]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Ranks:
    """Runs `function(*args, **kwargs)` on each of `count` ranks."""

    def __init__(self, count, function, /, *args, **kwargs):
        port, self.processes, self._pipes = free_port(), [], []
        for rank in range(count):
            ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
            environment = os.environ | ranks | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            receiver, sender = _context.Pipe(duplex=False)
            process = _context.Process(target=_main, args=(environment, sender, function, args, kwargs))
            process.start()
            sender.close()
            self.processes.append(process)
            self._pipes.append(receiver)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def outcomes(self, timeout=120):
        """Each rank's result or exception; None for one that was killed."""
        outcomes = []
        for pipe in self._pipes:
            assert pipe.poll(timeout), "a process hangs"
            try:
                outcomes.append(pipe.recv())
            except EOFError:
                outcomes.append(None)
        return outcomes

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            assert not any(pipe.poll() for pipe in self._pipes), self.outcomes()
            time.sleep(0.005)


def on_ranks(count, function, /, *args, **kwargs):
    with Ranks(count, function, *args, **kwargs) as ranks:
        outcomes = ranks.outcomes()
    for outcome in outcomes:
        assert not isinstance(outcome, str) or "Traceback" not in outcome, outcome
    return outcomes


def _main(environment, sender, function, args, kwargs):
    import traceback

    from accelerate import PartialState

    from maekit import MaekitError

    os.environ |= {name: str(value) for name, value in environment.items()}
    multiprocessing.set_start_method("fork", force=True)  # for loader workers
    try:
        result = function(*args, **kwargs)
        assert PartialState().num_processes == environment["WORLD_SIZE"]
        sender.send(result)
    except MaekitError as error:
        sender.send(f"exit {error.exit_code}: {error}")
    except Exception:
        sender.send(traceback.format_exc())


def command(*arguments, cwd=None, **environment):
    """Run a program of this environment, such as `maekit` or `accelerate`."""
    program = Path(sys.executable).parent / arguments[0]
    return subprocess.Popen(
        [program, *map(str, arguments[1:])],
        cwd=cwd,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def succeed(process):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
