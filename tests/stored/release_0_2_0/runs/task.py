import torch

import es

rows = torch.arange(16.0).view(8, 2) / 16
task = es.Task(
    model=torch.nn.Linear(2, 1), loss=lambda model, x: model(x).square(), data=rows, validation=rows, test=rows
)
