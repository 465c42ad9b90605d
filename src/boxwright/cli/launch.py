"""`--devices N`: the same command in N processes on this machine.

`torchrun` works too, but is not used here. It turns a user's mistake into a traceback and status 1,
kills processes that are still saving 30 seconds after SIGTERM, and must import PyTorch first.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from typer import Exit

from boxwright import console
from boxwright.console import fail_now, note, usable_cores

_EXPLAINED = 2, 128 + signal.SIGINT, 128 + signal.SIGTERM  # exits that come with a message


def spread_over(count: int) -> None:
    """Start the processes and exit with them. Returns at once in each of them, or if alone."""
    if "BOXWRIGHT_RENDEZVOUS" in os.environ:
        threading.Thread(target=_follow_launcher, daemon=True).start()
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        console.quiet = os.environ["RANK"] != "0"
        return
    if count == 1:
        return
    with TemporaryDirectory() as folder:
        threads = max(1, usable_cores() // count)
        shared = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", **os.environ}
        shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
        shared["BOXWRIGHT_RENDEZVOUS"] = f"file://{Path(folder, 'meeting')}"
        processes = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "boxwright", *sys.argv[1:]],
                stdin=subprocess.PIPE,
                env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                process_group=0,  # so that Ctrl+C reaches each once, from here
            )
            for rank in range(count)
        ]

        def pass_on(number: int, _: object) -> None:
            for process in processes:
                process.send_signal(number)

        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, pass_on)
        raise Exit(_outcome(processes))


def _outcome(processes: list[subprocess.Popen[bytes]]) -> int:
    """Wait until all have finished, or one has failed."""
    while None in (codes := [process.poll() for process in processes]) and not any(codes):
        time.sleep(0.02)
    for process in processes:
        process.kill()
        process.wait()
    rank, code = next(((rank, code) for rank, code in enumerate(codes) if code), (0, 0))
    if code and code not in _EXPLAINED:
        how = f"was ended by signal {-code}" if code < 0 else f"failed with status {code}"
        note(f"error: process {rank} {how}, so the others were stopped")
        return 1
    return code


def _follow_launcher() -> None:
    os.read(0, 1)  # nothing is ever sent, so this returns when the launcher is gone
    console.quiet = False
    fail_now("the command that started this process was killed", 1)
