"""The operator behind `flex_attention`, and what eager runs for it."""

from typing import Any

import torch
from torch._higher_order_ops.flex_attention import flex_attention, sdpa_dense

FLEX_ATTENTION = flex_attention


def spelled_flex_attention(*arguments: Any) -> Any:
    # Autocast acts on the queries, keys and values, and on nothing within.
    device = arguments[0].device.type
    if torch.is_autocast_enabled(device):
        narrow = torch.get_autocast_dtype(device)
        factors = (x if x.dtype == torch.float64 else x.to(narrow) for x in arguments[:3])
        with torch.autocast(device, enabled=False):
            return sdpa_dense(*factors, *arguments[3:])
    return sdpa_dense(*arguments)
