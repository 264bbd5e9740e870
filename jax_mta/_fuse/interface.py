"""What is known of a program's operands and results, beyond its jaxpr."""

import enum
from typing import NamedTuple

from jax.sharding import NamedSharding

from jax_mta._base.reporting import Name
from jax_mta._base.windows import Window


class Input(NamedTuple):
    name: Name = Name()
    is_leaf: bool = False  # Of the first tree: it stands for the leaf in reports.
    is_spare: bool = False  # If it is donated, any result may take its buffer.
    # On a mesh where types do not tell: how the leaf's work is split, and how this array is.
    sharding: NamedSharding | None = None
    own_sharding: NamedSharding | None = None
    window: Window | None = None  # If it is no operand of its own.
    is_spread: bool = False  # XLA makes it by broadcasting, and could do so inside its readers.


class Role(enum.Enum):
    UPDATE = "meant to be added to a parameter"
    REPLACEMENT = "the new value of a parameter, or of a part of the state"
    RESULT = "any other result of a step"
    MAPPED = "a result of tree_map"


class Output(NamedTuple):
    role: Role
    old: int | None = None  # The input whose buffer it would best take.
