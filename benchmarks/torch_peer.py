"""The same optimizer step with PyTorch's fused AdamW."""

from typing import Any

import torch

from benchmarks import timing
from benchmarks.cases import Case


def measure(case: Case, on_gpu: bool) -> dict[str, Any]:
    device = "cuda" if on_gpu else "cpu"
    params = [torch.nn.Parameter(torch.randn(s, device=device)) for s in case.shapes.values()]
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer = torch.optim.AdamW(params, lr=3e-4, weight_decay=1e-4, fused=True)

    def step() -> None:
        if case.clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        if on_gpu:
            torch.cuda.synchronize()

    figures = {"wall_us": timing.wall_us(step)}
    if not on_gpu:
        return figures
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(timing.TIMED_STEPS):
            step()
    return figures | timing.summarize(
        [
            timing.Activity(event.name, event.time_range.start, event.time_range.end)
            for event in profile.events()
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        ]
    )
