"""Every strategy, and minimize, as a user's script. Each rank prints one line of JSON."""

import hashlib
import json
import os
import sys

unlike = "unlike" in sys.argv
if unlike and os.environ["OMPI_COMM_WORLD_RANK"] == "1":
    os.environ |= {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}

import numpy as np  # noqa: E402
import torch  # noqa: E402 - it reads the variables above

import es  # noqa: E402
from es.strategies.methods import METHODS  # noqa: E402

calls = 0


def rosenbrock(x):
    global calls
    calls += len(np.atleast_2d(x))
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


if unlike:
    result = es.minimize(rosenbrock, np.zeros(12), max_evaluations=30_000, target=1e-9)
    os.write(1, json.dumps({"fun": round(result.fun, 12), "nfev": result.nfev}).encode() + b"\n")
    sys.exit()

results, sent = {}, 0
runs = [(name, {}) for name in METHODS.values()] + [("CompactGA", {"confidence": 0.9}), ("ARS", {"top": 2})]
for name, options in runs:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 5), torch.nn.Dropout(0.1), torch.nn.Linear(5, 1)]
    model = torch.nn.Sequential(*([es.ObservationNorm(4)] if "top" in options else []), *layers)
    trainer = es.Trainer(getattr(es, name)(model, population=12, **options), lambda m, x: m(x + m(x)).square())
    for _ in range(4):
        report = trainer.step(torch.randn(40, 4))
    sent = max(sent, 0 if "top" in options else report.bytes_sent)
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    results[f"{name} {options}"] = hashlib.sha256(weights).hexdigest()[:12]
for batched in (False, True):
    result = es.minimize(rosenbrock, np.zeros(2), max_evaluations=1501, batched=batched, restarts="bipop")
    results[f"minimize {batched}"] = [result.x.tolist(), result.fun, result.nfev, result.restarts]
os.write(1, json.dumps({"results": results, "calls": calls, "bytes": sent}).encode() + b"\n")
