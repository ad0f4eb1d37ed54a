"""Ranks train through an unroll, save it, and load it again."""

import json
import sys

import es
from tests.evaluation.test_unrolled import batch, trainer_for

trainer, loaded = (trainer_for(population=12, chunk_size=3) for _ in range(2))
found = {"bytes": []}
for step in range(6):
    found["bytes"].append(trainer.step(batch(step)).bytes_sent)
    if step == 2:
        trainer.save(sys.argv[1])
loaded.load(sys.argv[1])
loaded.state_dict()
for step in range(3, 6):
    loaded.step(batch(step))
found |= {"mean": trainer.strategy.mean.tolist(), "loaded": loaded.strategy.mean.tolist()}
try:
    trainer.state_dict() if trainer.rank == 0 else trainer.step(batch(6))
except es.TrainingError as error:
    found["lone save"] = str(error)
if trainer.rank == 0:
    print(json.dumps(found))
