"""`python -m jax_mta`: what is installed, and what would run on this machine."""

import platform
from collections.abc import Iterator

import jax
import jaxlib
import optax

import jax_mta
from jax_mta._native import hosts
from jax_mta._native.backends import BACKENDS, Backend


def _describe_backend(backend: Backend) -> str:
    if backend.module is None:
        return f"unavailable: {backend.load_problem}"
    missing = set(backend.module.ALL_OPS.split()) - backend.ops
    return (
        f"{backend.module.BUILD}; for jaxlib {backend.module.JAXLIB_VERSION} or newer; "
        f"ops: {', '.join(sorted(backend.ops)) or 'none'}"
        + (f"; through the reference: {', '.join(sorted(missing))}" if missing else "")
    )


def _describe_device(backend: Backend, device: jax.Device) -> Iterator[str]:
    title = f"  {backend.platform}:{device.id} {device.device_kind}"
    if problem := backend.device_problem(device):
        yield f"{title}: runs the reference, because {problem}"
        return
    ordinal = device.local_hardware_id
    yield f"{title} ({backend.native.device_description(ordinal)})"
    for capturing in (False,) if backend.platform == "cpu" else (False, True):
        label = "under capture" if capturing else "kernel arguments"
        size, reason = backend.native.arg_size(ordinal, capturing)
        yield f"    {label}: {round(size / 1024)}KB, because {reason}"


def main() -> None:
    print(
        f"jax_mta {jax_mta.__version__}, JAX {jax.__version__}, jaxlib {jaxlib.__version__}, "
        f"Optax {optax.__version__}, Python {platform.python_version()}"
    )
    print("Back ends")
    for backend in BACKENDS.values():
        print(f"  {backend.module_name}: {_describe_backend(backend)}")
    if reason := hosts.switched_off(is_generated=True):
        print(f"  Other kernels are switched off: {reason}")
    print("Devices")
    for backend in BACKENDS.values():
        for device in backend.local_devices():
            print(*_describe_device(backend, device), sep="\n")
    if jax.default_backend() not in ("cpu", "gpu"):
        print(f"  {jax.default_backend()}: runs the reference, because it has no kernels")


if __name__ == "__main__":
    main()
