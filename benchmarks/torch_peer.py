"""The same steps in PyTorch: fused where it can, and otherwise from its list operations."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.list_operations import LIST_OPERATIONS

Tensors = list[Any]
RATE = 3e-4


def _adagrad(params: Tensors) -> Any:
    try:
        fused = torch.optim.Adagrad(params, RATE, fused=True)
        fused.step()
    except RuntimeError:  # Older versions fuse it on the CPU only.
        return torch.optim.Adagrad(params, RATE, foreach=True)
    return fused


def _built_in(rule: str, params: Tensors) -> Any:
    optim = torch.optim
    makers = {
        "adamw": lambda: optim.AdamW(params, RATE, weight_decay=1e-4, fused=True),
        "amsgrad": lambda: optim.Adam(params, RATE, amsgrad=True, fused=True),
        "adamax": lambda: optim.Adamax(params, RATE, foreach=True),
        "radam": lambda: optim.RAdam(params, RATE, foreach=True),
        "adagrad": lambda: _adagrad(params),
        "adafactor": lambda: optim.Adafactor(params, RATE, foreach=True),
        "rmsprop": lambda: optim.RMSprop(params, RATE, foreach=True),
        "muon": lambda: optim.Muon(params, RATE, weight_decay=0.1),
        "sgd": lambda: optim.SGD(params, RATE, fused=True),
        "momentum": lambda: optim.SGD(params, RATE, 0.9, fused=True),
    }
    return makers[rule]().step if rule in makers else None


def _from_list_operations(rule: str, params: Tensors, grads: Tensors) -> Callable[[], Any]:
    mu, nu = ([torch.zeros_like(param) for param in params] for _ in range(2))

    def scale_by_trust(steps: Tensors) -> None:
        ratios = torch._foreach_div(torch._foreach_norm(params), torch._foreach_norm(steps))
        torch._foreach_mul_(steps, ratios)

    def lion() -> None:
        steps = torch._foreach_lerp(mu, grads, 0.1)
        torch._foreach_sign_(steps)
        torch._foreach_mul_(params, 1 - RATE * 1e-3)
        torch._foreach_add_(params, steps, alpha=-RATE)
        torch._foreach_lerp_(mu, grads, 0.01)

    def lamb() -> None:
        torch._foreach_lerp_(mu, grads, 0.1)
        torch._foreach_mul_(nu, 0.999)
        torch._foreach_addcmul_(nu, grads, grads, 0.001)
        roots = torch._foreach_sqrt(nu)
        torch._foreach_add_(roots, 1e-6)
        steps = torch._foreach_div(mu, roots)
        torch._foreach_add_(steps, params, alpha=0.01)
        scale_by_trust(steps)
        torch._foreach_add_(params, steps, alpha=-RATE)

    def lars() -> None:
        steps = torch._foreach_add(grads, params, alpha=1e-4)
        scale_by_trust(steps)
        torch._foreach_mul_(mu, 0.9)
        torch._foreach_add_(mu, steps, alpha=-RATE * 1e-3)
        torch._foreach_add_(params, mu)

    scale, found = (torch.tensor(x, device=params[0].device) for x in (1.0, 0.0))

    def check_and_unscale() -> None:
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, scale)

    special = {
        "lion": lion,
        "lamb": lamb,
        "lars": lars,
        "copy": lambda: torch._foreach_copy_(params, grads),
        "zeros_like": lambda: torch._foreach_zero_(params),
        "lerp": lambda: torch._foreach_lerp_(params, grads, 0.01),
        "addcmul": lambda: torch._foreach_addcmul_(params, grads, grads),
        "addcdiv": lambda: torch._foreach_addcdiv_(params, grads, grads),
        "global_norm": lambda: torch.nn.utils.get_total_norm(grads, foreach=True),
        "global_max": lambda: torch.stack(torch._foreach_max(grads)).max(),
        "all_finite": check_and_unscale,
        "unscale_and_check": check_and_unscale,
    }
    if rule in special:
        return special[rule]
    if LIST_OPERATIONS[rule].passes == 3:
        return lambda: getattr(torch, f"_foreach_{rule}_")(params, grads)
    return lambda: getattr(torch, f"_foreach_{rule}")(grads)


def measurer(case: Case, on_gpu: bool) -> Callable[[], dict[str, Any]]:
    device = "cuda" if on_gpu else "cpu"

    def random(shape: Any) -> Any:
        return case.data_mean + case.data_spread * torch.randn(shape, device=device)

    params = [random(shape) for shape in case.shapes.values()]
    for param in params:
        param.grad = random(param.shape)
    grads = [param.grad for param in params]
    work = _built_in(case.rule, params) or _from_list_operations(case.rule, params, grads)

    def step() -> None:
        if case.clip:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        work()
        if on_gpu:
            torch.cuda.synchronize()

    return lambda: _measure(step, case, on_gpu)


def _measure(step: Callable[[], None], case: Case, on_gpu: bool) -> dict[str, Any]:
    figures = {"wall_us": timing.wall_us(step, case.timed_steps)}
    if not on_gpu:
        return figures
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(case.timed_steps):
            step()
    return figures | timing.summarize(
        [
            timing.Activity(event.name, event.time_range.start, event.time_range.end)
            for event in profile.events()
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        ],
        case.timed_steps,
    )
