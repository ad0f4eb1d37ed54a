"""What ties stored results to the machine that wrote them: its arithmetic, and its paths."""

import hashlib
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

PLACEHOLDER = "@INPUTS@"  # stands for the folder that holds the tasks, the data and the base model


def arithmetic():
    """A hash of results whose last bits depend on the processor, and on the builds of torch and NumPy."""
    digest = hashlib.sha256(torch.__version__.encode())
    for size in (3, 8, 24, 67):
        numbers = (np.arange(size * size) ** 2 % 1009 / 505 - 0.999).reshape(size, size)
        gram = numbers @ numbers.T
        for array in (gram, *np.linalg.eigh(gram), np.exp(numbers), np.tanh(numbers), np.sin(numbers), numbers.sum()):
            digest.update(array.tobytes())
        for dtype in (torch.float64, torch.float32, torch.bfloat16):
            x = torch.from_numpy(numbers).to(dtype)
            results = [x @ x.T, x.softmax(1), x.erfinv(), x.tanh(), x.sum(), x.addcmul(x, x), F.layer_norm(x, [size])]
            if dtype != torch.bfloat16:
                results += [*torch.linalg.eigh(x @ x.T), *torch.linalg.qr(x)]
            for tensor in results:
                digest.update(tensor.double().numpy().tobytes())
    return digest.hexdigest()


def replace_path(run, old, new):
    """In a run's config.toml, and in its journal's first line, which names a base model."""
    config = run / "config.toml"
    config.write_text(config.read_text().replace(str(old), str(new)))
    journal = run / "journal.log"
    if journal.exists():
        first, rest = journal.read_bytes().split(b"\n", 1)
        header = first.partition(b" ")[2].replace(str(old).encode(), str(new).encode())
        journal.write_bytes(b"%08x %s\n%s" % (zlib.crc32(header), header, rest))


def copy_run(case, place):
    """A copy of the stored run in `place`, with its inputs beside it."""
    stored = Path(__file__).parent
    inputs = shutil.copytree(stored / "inputs", place / "inputs")
    shutil.copy(stored / "tasks.py", inputs)
    run = shutil.copytree(stored / "runs" / case, place / "run")
    replace_path(run, PLACEHOLDER, inputs)
    return run
