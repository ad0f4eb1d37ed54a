"""Logged searches under mpirun. The argument is their folder."""

import json
import math
import sys

from mpi4py import MPI
from scipy.optimize import rosen

import es

SPACE = {"rate": es.Float(1e-5, 1e-1, log=True), "layers": es.Int(1, 8), "act": es.Choice(["relu", "tanh"])}
calls, reports = [], []


def loss(point):
    calls.append(point)
    return (math.log10(point["rate"]) + 2.5) ** 2 + (point["layers"] - 6) ** 2 + (point["act"] != "tanh")


options = {"constraints": lambda point: point["rate"] * point["layers"] - 0.01, "max_evaluations": 100}
result = es.minimize(loss, SPACE, out=sys.argv[1], callback=reports.append, **options)
mine = {"result": [result.x, result.fun, result.nit], "calls": len(calls), "reports": len(reports)}
try:
    es.minimize(loss, SPACE, out=sys.argv[1], seed=1, **options)
except es.InputError as error:
    mine["refusal"] = str(error)
try:
    es.minimize(rosen, [0, 0], constraints=lambda x: "fine" if MPI.COMM_WORLD.rank == 1 else -1)
except es.InputError as error:
    mine["fault"] = str(error)
mine["longer"] = es.minimize(loss, SPACE, out=sys.argv[1], **options | {"max_evaluations": 110}).fun


def tell_and_drift(strategy, *arguments, tell=es.CMAES.tell):
    """As on other hardware, but far worse."""
    tell(strategy, *arguments)
    strategy.sigma *= 1 + 0.01 * MPI.COMM_WORLD.rank


es.CMAES.tell = tell_and_drift
mine["lq"] = es.minimize(rosen, [0, 0], method="lq", max_evaluations=190).fun
mine["noisy"] = es.minimize(rosen, [0, 0], noisy=True, max_evaluations=250).x.tolist()
if ranks := MPI.COMM_WORLD.gather(mine):
    print(json.dumps({"ranks": ranks}))
