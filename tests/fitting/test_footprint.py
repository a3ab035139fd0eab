import torch
from torch import nn

import jupyter_gpu
from jupyter_gpu.fitting.report.footprint import Footprint


def test_a_loop_that_sets_its_own_gradients_is_weighed_only_at_first(monkeypatch):
    weighings, weigh = [], Footprint.weigh
    monkeypatch.setattr(Footprint, "weigh", lambda *a, **k: weighings.append(weigh(*a, **k)))
    model = nn.Linear(64, 64, bias=False, dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    with jupyter_gpu.fitbatch() as fit, torch.no_grad():
        for _ in range(20):
            model.weight.grad = model(torch.eye(64, dtype=torch.float32))
            optimizer.step()
    assert len(weighings) <= 4  # two steps, and the end
    memory = fit.report.memory
    assert memory.weights == memory.gradients == memory.optimizer_state == 64 * 64 * 4
