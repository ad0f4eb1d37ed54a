"""What a run runs on, how precisely that multiplies, and how much memory the run took."""

from __future__ import annotations

import os
import platform
import re
import resource
import sys
from pathlib import Path
from typing import Any

import torch


def _proc_field(file: str, name: str) -> str | None:
    path = Path("/proc", file)
    match = re.search(rf"^{name}\s*:\s*(.+)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return match[1] if match else None


def describe(device: torch.device) -> dict[str, Any]:
    return {
        "cpu": _proc_field("cpuinfo", "model name") or platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "torch": str(torch.__version__),
    }


def peak_memory(device: torch.device) -> int:
    """Bytes: the most that torch has held on a GPU, or else the process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if peak := _proc_field("self/status", "VmHWM"):  # Linux's getrusage also counts the parent's peak
        return int(peak.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def rounds_products(device: torch.device) -> bool:
    """Whether the user has let float32 matrix products round their inputs to TF32 or bf16."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return backend.matmul.fp32_precision not in ("none", "ieee")
