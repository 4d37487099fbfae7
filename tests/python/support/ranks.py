"""What each of two gloo processes runs for test_distributed.py. A failed assertion ends its process."""

import copy
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from watched import Watched, library_calls

graphs = []
backend = Watched(graphs.append)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block())


def train(run, parameters, part=slice(None)):
    torch.manual_seed(1)
    parameters = list(parameters)
    optimiser = torch.optim.SGD(parameters, lr=0.5, foreach=False)
    for batch in torch.randn(3, 8, 32):
        (run(batch[part]) - batch[part]).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in parameters]


def assert_trains_like_one_process(model, part):
    alone = blocks()
    torch.testing.assert_close(
        train(torch.compile(model, backend=backend), model.parameters(), part), train(alone, alone.parameters())
    )
    assert sum("source" in step for graph in graphs for step in graph.steps) >= 4


def ddp(rank):
    # Buckets this small have Dynamo cut the graph, so that gradients are sent while the backward goes on.
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1000
    assert_trains_like_one_process(
        nn.parallel.DistributedDataParallel(blocks(), bucket_cap_mb=0.005), slice(rank, None, 2)
    )
    assert len(graphs) > 2


def fsdp(rank):
    model, mesh = blocks(), init_device_mesh("cpu", (2,))
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    assert_trains_like_one_process(model, slice(rank, None, 2))


def tensor_parallel(rank):
    model, mesh = blocks(), init_device_mesh("cpu", (2,))
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    assert_trains_like_one_process(model, slice(None))
    assert any("all_reduce" in name for graph in graphs for name in library_calls(graph))


def ordering(rank):
    def fn(x, y, weight):
        total = collectives.wait_tensor(collectives.all_reduce(x.T * 2, "sum", dist.group.WORLD))
        gathered = collectives.all_gather_tensor(y, 0, dist.group.WORLD)
        product = (x + 1).double() @ weight
        y.mul_(3)
        return total.T + x, gathered + 1, product

    x, y = (torch.arange(512.0 * 300).view(512, 300) % 7 + rank for _ in range(2))
    arguments = x, y, torch.ones(300, 4).double()
    copies = copy.deepcopy(arguments)
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    for call in range(10):
        both = [copies[1] + (other - rank) * 3**call for other in range(2)]
        total, gathered, _ = compiled(*arguments)
        torch.testing.assert_close(total, 2 * (2 * x + 1 - 2 * rank) + x)
        torch.testing.assert_close(gathered, torch.cat(both) + 1)
        copies[1].mul_(3)
    names = [name.split(".")[1] for name in library_calls(graphs[0])]
    assert [name for name in names if name != "wait_tensor"][:2] == ["all_reduce", "all_gather_into_tensor"], names
    assert names.index("mm") < names.index("wait_tensor"), names


if __name__ == "__main__":
    style, rank, meeting_place = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{meeting_place}", rank=int(rank), world_size=2)
    globals()[style](int(rank))
    dist.destroy_process_group()
