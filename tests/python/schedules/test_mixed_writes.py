"""Random mixes of writes and reads through views, on a tensor large enough for them to be made in place."""

import random

import pytest
import torch

from eager import assert_like_eager, compile_whole

STATEMENTS = [
    "out.view(-1)[{few}::{step}] += 1",
    "out[{row}] = x",
    "out.fill_diagonal_({few})",
    "out.diagonal({few}).mul_(2)",
    "out.unfold(0, 2, 2)[{other}].add_(1)",
    "out.as_strided((3, 5), ({step}, 2), {offset}).add_({few})",
    "out.view(torch.int32)[{row}] += {few}",
    "out.view(torch.int32)[:, {few}] ^= 3",
    "out.view(torch.int32)[{row}] = out.view(torch.int32)[{other}]",
    "out[:, {few}::300] = {few}",
    "out[{row}, {few}] = out[{other}, 3]",
    "out.T[{few}] -= 1",
    "out = out + 1",
    "kept.append(out.as_strided((4, 4), (1, {step}), {offset}) * 1)",
    "kept.append(out.as_strided((4, 4), (7, 1), {offset}))",
    "kept.append(out.view(torch.int32)[{row}] + 0)",
    "kept.append(out.view(torch.int32)[{row}])",
    "kept.append(out.amax(0))",
]


@pytest.mark.parametrize("seed", range(24))
def test_they_give_eagers_values_and_aliasing(seed):
    dice = random.Random(seed)
    lines = [dice.choice(["out = out * 2", "pass"])]
    for statement in dice.choices(STATEMENTS, k=dice.randrange(1, 12)):
        limits = {"few": (0, 9), "step": (301, 1000), "row": (45, 100), "other": (0, 45), "offset": (0, 20_000)}
        lines.append(statement.format(**{name: dice.randrange(*each) for name, each in limits.items()}))
    source, scope = "\n    ".join(["def fn(out, x):", "kept = []", *lines, "return out, *kept"]), {"torch": torch}
    print(source)
    exec(source, scope)
    given = torch.randint(1, 9, (100, 400)).float(), torch.randint(1, 9, (400,)).float()
    assert_like_eager(scope["fn"], *given, compiled=compile_whole(scope["fn"], dynamic=seed % 4 == 0))
