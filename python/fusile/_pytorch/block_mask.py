"""What the blocks of a `BlockMask` mean: one that is not listed is hidden, and a full one skips `mask_mod`.

PyTorch's reference applies `mask_mod` alone. Nothing that is traced tells whether the blocks follow from that, as
`create_block_mask`'s do. So their lists become a table, which the kernels look up by position, once for each tile.
"""

from typing import Any, cast

import torch
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE

from fusile._pytorch.sizes import example_of, is_known

_PARTIAL, _FULL = 1, 2
# Searching a list for each block saves two launches, but takes cubic time.
_LONGEST_SEARCHED = 64


def _table_of(lists: dict[int, tuple[torch.Tensor, torch.Tensor]], columns: int) -> torch.Tensor:
    """By block, the greatest state whose counts and indices list it, and else zero. A further column takes the unused
    entries."""
    parts = [
        torch.where(torch.arange(indices.size(-1), device=indices.device) < counts[..., None], indices, columns)
        for counts, indices in lists.values()
    ]
    rows, entries, device = parts[0].shape[:-1], parts[0].size(-1), parts[0].device
    if 0 < example_of(entries) <= _LONGEST_SEARCHED and all(part.shape == parts[0].shape for part in parts):
        states: Any = 0
        blocks = torch.arange(columns + 1, device=device)
        for state, part in zip(lists, parts, strict=True):
            states = torch.where(part[..., None, :] == blocks[:, None], state, states)
        return cast(torch.Tensor, states).int().amax(-1)
    table = torch.zeros(*rows, columns + 1, dtype=torch.int32, device=device)
    for state, part in zip(lists, parts, strict=True):
        table = table.scatter(-1, part.long().clamp(max=columns), state)
    return table


def _cycled(x: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """PyTorch's kernels take a batch or a head modulo the mask's number of them."""
    if is_known(x.size(dim) == 1) or is_known(x.size(dim) == size):
        return x
    turns = (size + x.size(dim) - 1) // x.size(dim)
    return x.unsqueeze(dim).repeat_interleave(turns, dim).flatten(dim, dim + 1).narrow(dim, 0, size)


def with_blocks_in_mask_mod(block_mask: tuple[Any, ...], query: torch.Tensor, key: torch.Tensor) -> tuple[Any, ...]:
    """Takes and gives the tuple of `BlockMask.as_tuple`."""
    _, _, counts, indices, full_counts, full_indices, *_, mask_mod = block_mask
    height, width = map(int, block_mask[-3:-1])
    # That stands for no mask.
    if height == width == _LARGE_SPARSE_BLOCK_SIZE:
        return block_mask
    lists = {_PARTIAL: (counts, indices)} | ({} if full_counts is None else {_FULL: (full_counts, full_indices)})
    table = _table_of(lists, (key.size(2) + width - 1) // width)
    table = table[(None,) * (4 - table.dim())]
    table = _cycled(_cycled(table, 0, query.size(0)), 1, query.size(1))
    # The compiler makes a view of this, so a lookup needs no check. With the further column it is never contiguous,
    # so no guard asks whether the lengths fill their blocks.
    states = table.repeat_interleave(height, -2).repeat_interleave(width, -1)
    states = states.narrow(-1, 0, key.size(2)).narrow(-2, 0, query.size(2))
    repeated = [dim for dim, size in enumerate(states.shape) if is_known(size == 1)]
    states = states.squeeze(repeated)

    def is_seen(b: torch.Tensor, h: torch.Tensor, i: torch.Tensor, j: torch.Tensor, *captured: Any) -> Any:
        state = states[tuple(position for dim, position in enumerate((b, h, i, j)) if dim not in repeated)]
        return (state >= _PARTIAL) & ((state >= _FULL) | mask_mod(b, h, i, j, *captured))

    return *block_mask[:-1], is_seen
