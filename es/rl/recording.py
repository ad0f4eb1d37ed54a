"""Writing an episode as a GIF or a video."""

from __future__ import annotations

import importlib.util
from pathlib import Path

import numpy as np

from es.core.errors import InputError, first_line

_GIF_FPS = 50  # GIF counts in hundredths of a second, and viewers slow down anything faster


def check_path(path: Path) -> None:
    """Refuse what `write` could not write, before an episode is played for it."""
    packages = {".gif": ["imageio"], ".mp4": ["imageio", "imageio_ffmpeg"]}.get(path.suffix.lower())
    if packages is None:
        raise InputError(f"cannot record to {path}: the name must end in .gif or .mp4")
    if path.exists() or not path.parent.is_dir():
        raise InputError(f"cannot record to {path}: " + ("it exists" if path.exists() else "its folder does not exist"))
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise InputError(f"recording to {path.suffix} needs another package: pip install {' '.join(missing)}")


def write(path: Path, frames: list[np.ndarray], fps: float) -> None:
    import imageio.v3 as imageio

    try:
        if path.suffix.lower() == ".gif":
            stride = int(np.ceil(fps / _GIF_FPS))
            imageio.imwrite(path, frames[::stride], duration=1000 * stride / fps, loop=0)
        else:
            imageio.imwrite(path, frames, fps=fps, plugin="FFMPEG", macro_block_size=2)
    except OSError as error:
        raise InputError(f"cannot write {path}: {first_line(error)}") from None
