"""Has max pooling save the positions of its maxima in the narrowest integers that hold them.

As int64 they are four times as large as a 16-bit result, and half of all that the forward and the backward move.
"""

import math
import operator

import torch
from torch import fx

from fusile._pytorch.calls import operators
from fusile._pytorch.partition import is_in_backward, must_save
from fusile._pytorch.retracing import insert_call
from fusile._pytorch.sizes import is_known

_POOLS = dict(zip(operators("max_pool2d_with_indices max_pool3d_with_indices"), (2, 3), strict=True))


def narrow_positions(joint: fx.Graph) -> None:
    for op, pixel_dims in _POOLS.items():
        for pool in joint.find_nodes(op="call_function", target=op):
            image = pool.args[0].meta["val"]
            pixels = math.prod(image.shape[-pixel_dims:])
            fitting = [dtype for dtype in (torch.int16, torch.int32) if is_known(pixels <= torch.iinfo(dtype).max)]
            if not fitting or not image.is_cuda or is_in_backward(pool) or "recompute" in pool.meta:
                continue
            for positions in list(pool.users):
                is_saved = positions.users and all(map(is_in_backward, positions.users))
                if positions.target is operator.getitem and positions.args[1] == 1 and is_saved:
                    _save_as(positions, fitting[0])


def _save_as(positions: fx.Node, dtype: torch.dtype) -> None:
    readers = list(positions.users)
    narrow = insert_call(positions.next, torch.ops.aten._to_copy.default, positions, dtype=dtype)
    narrow.meta = {**positions.meta, "val": narrow.meta["val"]}
    narrow.meta.pop("tensor_meta", None)
    must_save(narrow)
    for reader in readers:
        reader.replace_input_with(
            positions, insert_call(reader, torch.ops.aten._to_copy.default, narrow, dtype=torch.int64)
        )
