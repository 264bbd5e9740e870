"""What the caller knows about a program's operands and results, and its jaxpr does not say."""

import enum
from typing import NamedTuple

from jax.sharding import NamedSharding

from jax_mta._base.reporting import Name
from jax_mta._base.windows import Window


class Input(NamedTuple):
    name: Name = Name()
    is_leaf: bool = False  # Of a leaf's arrays, this is the one that reports count and name.
    is_state: bool = False  # Its name is used only for work that no gradient or parameter is in.
    is_spare: bool = False  # Nothing reads it later, so if it is donated a result may overwrite it.
    # On Auto axes, where types carry no sharding: that of the leaf's work, and this array's own.
    sharding: NamedSharding | None = None
    own_sharding: NamedSharding | None = None
    window: Window | None = None  # Where it lies in another operand, if it is not one itself.
    is_broadcast: bool = False  # It comes from a broadcast, which XLA could fuse into its readers.


class Role(enum.Enum):
    UPDATE = "meant to be added to a parameter"
    REPLACEMENT = "the new value of a parameter, or of a part of the state"
    RESULT = "any other result of a step"
    MAPPED = "a result of tree_map"


class Output(NamedTuple):
    role: Role
    alias: int | None = None  # The index of the input whose buffer it should reuse.
