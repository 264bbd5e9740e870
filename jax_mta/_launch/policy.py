"""Where XLA is faster than a kernel that could take the leaf, for built-in and generated ops.

Each function gives the reason to leave a leaf of `size` elements to XLA, or None.
"""

# An update that other code reads costs the kernel an extra pass, where XLA would fuse the reference
# into the reader. From this many elements on, that costs more than the launch that it saves.
LIVE_UPDATE_ELEMENTS = 1 << 16

# XLA fuses arithmetic on a gradient into the reference, but has to write it out for a kernel. From
# this many elements on, those 8 bytes for each take longer than the launch that the kernel saves.
COMPUTED_GRADIENT_ELEMENTS = 1 << 20

# State from host memory takes far longer to transfer than to update, and XLA frees it sooner around
# its own kernels. From this many elements on, that memory is worth an extra launch.
OFFLOADED_ELEMENTS = 1 << 16

# The CPU kernels call the C library for each element, which is several times slower than XLA's own
# exp or tanh. Below this, a leaf takes only microseconds, and the kernel saves compile time.
CPU_LIBM_ELEMENTS = 1 << 10


def libm_reason(size: int, *, on_cpu: bool) -> str | None:
    """For an op that calls the C library."""
    if on_cpu and size >= CPU_LIBM_ELEMENTS:
        return "XLA has this function on the CPU's vector instructions, and the leaf is large"
    return None


def live_update_reason(size: int, *, gradient_is_computed: bool) -> str | None:
    """For a step whose update other code in the same program reads."""
    if size >= LIVE_UPDATE_ELEMENTS:
        return "other code reads the update of a large leaf"
    if gradient_is_computed:
        return "other code computes the gradient and reads the update, and XLA can fuse all three"
    return None


def offload_reason(size: int) -> str | None:
    """For a leaf with an array that comes from host memory."""
    if size >= OFFLOADED_ELEMENTS:
        return "a large leaf comes from host memory, and XLA keeps fewer on the device at once"
    return None


def own_pass_reason(size: int) -> str | None:
    """For a leaf with an array that XLA would compute in a pass of its own."""
    if size >= COMPUTED_GRADIENT_ELEMENTS:
        return "other code computes on a large leaf first, and XLA can fuse the two"
    return None
