"""Imports torch once, which takes seconds, and forks for each program that sitecustomize.py hands over.

Nothing of the project or of MPI is imported here. The argument is a listening socket. It ends when stdin closes.
"""

import contextlib
import fcntl
import gc
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # Any torch.optim optimizer imports it, which takes as long again.
import transformers.models.llama.modeling_llama  # noqa: F401 - the tiny language models are of this family

MOST_DESCRIPTORS = 128


def next_connection(listener):
    """Returns only in a fork, once for each connection."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return connection
        connection.close()
    os._exit(0)


def watch(pid, connection):
    """Report how the program ends, and kill it if its stand-in dies first."""
    ended = threading.Event()

    def kill_when_closed():
        select.select([connection], [], [])
        if not ended.is_set():
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_when_closed).start()
    try:
        with contextlib.suppress(BrokenPipeError):
            connection.sendall(b"%d\n" % pid)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        ended.set()
        connection.sendall(b"%d\n" % status)
    finally:
        os._exit(0)


def take_over(request, received):
    """Take the stand-in's open files, folder and environment, and fresh random numbers as a new process has."""
    moved = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, MOST_DESCRIPTORS) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(moved, request["descriptors"], strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.path[:] = request["path"]
    sys.orig_argv = request["command"]
    np.random.seed()
    torch.seed()


def run(arguments):
    """As `python [-P] (-m MODULE | -c CODE | FILE) ...` does."""
    is_safe_path = arguments[0] == "-P"
    if is_safe_path:
        arguments = arguments[1:]
    first = arguments[0]
    if not is_safe_path:
        sys.path.insert(0, {"-m": str(Path.cwd()), "-c": ""}.get(first, str(Path(first).resolve().parent)))
    if first == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")


def main():
    gc.freeze()  # or each fork's collector would walk torch's objects, and so copy them
    connection = next_connection(socket.socket(fileno=int(sys.argv[1])))
    received = socket.recv_fds(connection, 1, MOST_DESCRIPTORS)[1]
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    if pid := os.fork():
        watch(pid, connection)
    connection.close()
    take_over(request, received)
    run(request["command"][1:])


if __name__ == "__main__":
    main()
