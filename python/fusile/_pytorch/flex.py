"""The operator behind `flex_attention`, and what eager runs for it."""

from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention, sdpa_dense

FLEX_ATTENTION = flex_attention


def spelled_flex_attention(*arguments: Any) -> Any:
    # Autocast would act on the products within, which it does not in eager.
    if torch.is_autocast_enabled("cpu"):
        return flex_attention(*arguments)
    return sdpa_dense(*arguments)
