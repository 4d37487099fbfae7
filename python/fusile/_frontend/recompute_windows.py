"""Has a GPU's backward compute a small depthwise convolution again, in place of saving it for the activation after it.

The gradient of its filters needs its image anyway. So the backward reads as much as it would, and the forward writes
one tensor less.
"""

import math

import torch
from torch import fx

from fusile._frontend.recomputing import forward_users, is_cheap
from fusile._pytorch.partition import is_in_backward, must_recompute, with_views
from fusile._pytorch.retracing import values_of
from fusile._pytorch.sizes import is_known

# With more, the arithmetic takes longer than the traffic that it spares.
_MAX_TAPS = 9


def recompute_windows(joint: fx.Graph, matmul: str) -> None:
    if matmul == "aten":
        return
    for convolution in joint.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        if is_in_backward(convolution) or not _is_small_and_depthwise(convolution):
            continue
        views = with_views([convolution])
        if _has_filter_gradient(convolution) and all(is_cheap(user) for view in views for user in forward_users(view)):
            for view in views:
                must_recompute(view)


def _has_filter_gradient(convolution: fx.Node) -> bool:
    image, filters = convolution.all_input_nodes[:2]
    backwards = (user for user in image.users if user.target is torch.ops.aten.convolution_backward.default)
    return any(user.args[2] is filters and user.args[-1][1] for user in backwards)  # type: ignore[index]


def _is_small_and_depthwise(convolution: fx.Node) -> bool:
    image, filters = values_of(convolution.args[:2])
    is_transposed, groups = convolution.args[6], convolution.args[8]
    return (
        image.is_cuda
        and image.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and not is_transposed
        and is_known(image.size(1) == groups)
        and is_known(filters.size(0) == groups)
        and is_known(math.prod(filters.shape[1:]) <= _MAX_TAPS)
    )
