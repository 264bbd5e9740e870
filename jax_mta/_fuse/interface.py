"""What is known about a program's arrays from outside of its jaxpr."""

from typing import NamedTuple

from jax.sharding import NamedSharding

from jax_mta._base.reporting import Name
from jax_mta._base.windows import Window
from jax_mta._launch.dataflow.ownership import Owner


class Label(NamedTuple):
    """What one of our functions says about a leaf that it was given."""

    name: Name = Name()
    # On Auto axes, where types carry no sharding: that of the leaf's work, and this array's own.
    sharding: NamedSharding | None = None
    own_sharding: NamedSharding | None = None


class Input(NamedTuple):
    owner: Owner = Owner.NEEDED
    argument: str = ""  # The name of the step's argument that it is, or is computed from.
    is_state: bool = False  # It comes from an argument, so a result may be its new value.
    is_fusible: bool = False  # XLA could compute it inside a kernel of its own that reads it.
    window: Window | None = None  # Where it lies in another operand, if it is not one itself.


class Output(NamedTuple):
    alias: int | None = None  # The index of the input that it replaces, in that input's buffer.
    is_fusible: bool = False  # XLA could compute it inside its readers, and never store it.
