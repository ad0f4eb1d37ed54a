"""Asynchronous searches under mpirun. Rank 0 is slow."""

import json
import sys
import threading
import time

from mpi4py import MPI

import es

rank, mine = MPI.COMM_WORLD.rank, {"calls": 0, "main thread": True}


def f(x):
    mine["calls"] += 1
    mine["main thread"] &= threading.current_thread() is threading.main_thread()
    time.sleep(0.08 if rank == 0 else 0.001)
    return x @ x


results = {"best": es.minimize(f, [1.0, 1.0], max_evaluations=300, out=sys.argv[1]).fun}
try:
    es.minimize(sum, [1.0], constraints=lambda x: "text" if rank == 1 else 0, asynchronous=True)
except es.InputError as error:
    mine["fault"] = str(error)
results["stopped"] = es.minimize(sum, [1.0], callback=lambda _: rank == 2, asynchronous=True).message
result = es.minimize(lambda x: (x[0] ** 2, (x[0] - 1) ** 2), [1.0], objectives=2, max_evaluations=90, asynchronous=True)
results["front"] = [(x.tolist(), values) for x, values in result.front]
if ranks := MPI.COMM_WORLD.gather(mine | {"results": results}):
    print(json.dumps({"ranks": ranks}))
