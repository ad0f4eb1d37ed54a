"""What a launcher knows of its ranks. With fault tolerance mpirun itself exits with 0 even if they all die."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

_POLL_SECONDS = 0.1
_JOIN_SECONDS = 2.0  # for the survivors to show that they go on without a rank that died as they started
_EXIT_SECONDS = 15.0  # for the job to end once a rank has given its status


class Watch:
    """Reads the words that ranks leave in `folder`, as `environment.leave_word` writes them."""

    def __init__(self, folder: Path, job: subprocess.Popen[bytes]) -> None:
        self._folder, self._job = folder, job
        self.lost_at_start = False

    def status(self) -> int | None:
        """The worst exit status that a rank has given."""
        return max((int(text) for path in self._folder.glob("status-*") if (text := path.read_text())), default=None)

    def run(self) -> None:
        """Until the job ends, end it if it hangs: MPI's start-up waits for ever for a rank that is gone."""
        since: float | None = None
        while self._job.returncode is None:
            ended = self.status() is not None
            stuck = not ended and not any(self._folder.glob("joined-*")) and self._has_dead_rank()
            since = (since or time.monotonic()) if ended or stuck else None
            if since is not None and time.monotonic() - since > (_EXIT_SECONDS if ended else _JOIN_SECONDS):
                self.lost_at_start = stuck
                self._job.terminate()
                return
            time.sleep(_POLL_SECONDS)

    def end_stragglers(self) -> None:
        """A launcher can leave a stopped rank behind. Its environment shows that it is ours, and no reused number."""
        for pid in self._ranks():
            with contextlib.suppress(OSError):
                if os.fsencode(f"SEEDWISE_JOB={self._folder}") in Path(f"/proc/{pid}/environ").read_bytes().split(
                    b"\0"
                ):
                    os.kill(pid, signal.SIGKILL)

    def _ranks(self) -> list[int]:
        return [int(path.name.removeprefix("started-")) for path in self._folder.glob("started-*")]

    def _has_dead_rank(self) -> bool:
        for pid in self._ranks():
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return True
        return False
