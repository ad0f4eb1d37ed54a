"""Python runs this as it starts. It hands the program to a fork of server.py, and stands in for that process.

So whoever started it, mpirun included, sees the program's output, exit status and death, and can signal it.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import traceback
from pathlib import Path

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCONT)


def inherited_descriptors():
    found = []
    for path in Path("/dev/fd").iterdir():
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            if os.get_inheritable(int(path.name)):
                found.append(int(path.name))
    return found


def hand_over(servers):
    """Returns the program's exit status, or minus the signal that ended it."""
    descriptors = inherited_descriptors()
    rank = int(os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK", 0)))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(servers[rank % len(servers)])
    socket.send_fds(connection, [b"."], descriptors)
    request = {
        "command": sys.orig_argv,
        "path": sys.path,
        "folder": str(Path.cwd()),
        "environment": dict(os.environ),
        "descriptors": descriptors,
    }
    connection.sendall(json.dumps(request).encode() + b"\n")
    answers = connection.makefile()
    pid = int(answers.readline())

    def pass_on(number, _):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    for number in PASSED_ON:
        signal.signal(number, pass_on)
    return int(answers.readline())


def end_as(status):
    if status >= 0:
        os._exit(status)
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)


if __name__ == "sitecustomize":
    try:
        end_as(hand_over(os.environ["WARM_SERVERS"].split(os.pathsep)))
    except Exception:  # Python would carry on, and run the program a second time.
        traceback.print_exc()
        os._exit(os.EX_SOFTWARE)
