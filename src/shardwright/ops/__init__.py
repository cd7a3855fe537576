"""The ops, one file for each family. Each file holds its primitives, and lowers PyTorch's ops onto them."""

from shardwright.ops import (  # noqa: F401  (importing a family registers its lowerings)
    attention,
    contractions,
    convolutions,
    creation,
    elementwise,
    indexing,
    library,
    losses,
    normalizations,
    pointwise,
    random,
    recurrent,
    reductions,
    selections,
    views,
)
