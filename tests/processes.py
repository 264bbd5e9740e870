"""Runs a program in several processes under jax.distributed, which talk over loopback."""

import concurrent.futures
import socket

from support import ROOT, run_python

JOIN = """
import faulthandler, sys
address, count, index, timeout = sys.argv[1], *map(int, sys.argv[2:])
# A process that hangs in a collective prints where it is, and ends.
faulthandler.dump_traceback_later(timeout, exit=True)
import jax
jax.distributed.initialize(
    address, count, index, local_device_ids=[0], coordinator_bind_address=address
)
"""


def in_processes(program, settings, timeout):
    """Starts a process for each dict of environment variables, and returns them when all end."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def run(index):
        arguments = address, len(settings), index, timeout
        return run_python("-c", JOIN + program, *arguments, cwd=ROOT / "tests", **settings[index])

    with concurrent.futures.ThreadPoolExecutor(len(settings)) as pool:
        return list(pool.map(run, range(len(settings))))
