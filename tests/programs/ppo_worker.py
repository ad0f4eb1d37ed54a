"""One rank of a PPO job. It prints what it has after two steps, and whether it stepped by the mean gradient."""

import json

import torch
import torch.distributed as dist

from backprop_baseline.command import make_learner
from backprop_baseline.settings import BASELINE
from es.core.batches import fingerprint
from es.run.command_line import Request
from es.run.loop import Run

given = {"task": "gym:Acrobot-v1", "envs": 3, "rollout_steps": 64, "minibatch": 64, "epochs": 1, "clip": 1e6}
learner = make_learner(Run(Request(BASELINE, BASELINE.resolve(given))))
own, gradient = [], learner._gradient
learner._gradient = lambda *arguments: (own.append(gradient(*arguments)), own[-1].clone())[1]
learner.step(None, 1.0)
dist.all_gather(both := [torch.empty_like(own[0]) for _ in range(2)], own[0])
is_mean = torch.allclose(learner._adam[0] / 0.1, (both[0] + both[1]) / 2, atol=1e-6) and not torch.equal(*both)
row = learner.step(None, 1.0)
state = learner.state(None)
found = {"state": fingerprint(state), "seen": int(state["networks"]["policy.norm.count"]), "is_mean": is_mean}
print(json.dumps(found | {"row": row, "size": len(own[0])}), flush=True)
dist.destroy_process_group()
