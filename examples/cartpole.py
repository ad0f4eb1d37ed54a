"""Balance a pole with a linear policy and augmented random search (ARS). It needs the extra `gym`."""

import torch

import es

torch.manual_seed(0)
episodes = es.Episodes("CartPole-v1")
policy = episodes.policy("linear")
before = episodes.evaluate(policy, 10).mean()

strategy = es.ARS(policy, population=16, top=4, sigma=0.3, lr=0.3, maximize=True)
trainer = es.Trainer(strategy, episodes)
for _ in range(10):
    report = trainer.step()
    print(f"generation {report.step}: the members' mean return is {report.loss:.0f}")

after = episodes.evaluate(policy, 10).mean()
episodes.close()
print(f"the pole stood for {before:.0f} steps before training, and for {after:.0f} of 500 after")
