"""A large product that only reductions read is never held whole, forward or backward."""

import pytest
import torch
import torch.nn.functional as F

from random_step import peak_of
from watched import Watched

BATCH, LENGTH, WIDTH, WORDS = 3, 701, 40, 33_001
LOGIT_BYTES = 4 * BATCH * LENGTH * WORDS


def plain(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight).float().flatten(0, 1), labels.flatten())


def capped_smoothed_and_ignored(x, weight, bias, labels):
    logits = 3 * (F.linear(x, weight, bias) / 3).tanh()
    labels = labels.masked_fill(labels % 5 == 0, -100).flatten()
    return F.cross_entropy(logits.float().view(-1, WORDS), labels, label_smoothing=0.1, reduction="sum")


def shifted(x, weight, bias, labels):
    logits = 3 * (x @ weight.T / 3).tanh()
    return F.cross_entropy(logits[:, :-1].reshape(-1, WORDS), labels[:, 1:].reshape(-1), reduction="none")


def classes_second(x, weight, bias, labels):
    return F.cross_entropy(F.linear(x, weight).transpose(1, 2), labels, weight=bias.detach().abs())


def log_probabilities(x, weight, bias, labels):
    return F.linear(x, weight).log_softmax(-1).gather(-1, labels[..., None]).sum(1)


def by_logsumexp(x, weight, bias, labels):
    logits = F.linear(x, weight, bias).flatten(0, 1)
    return logits[torch.arange(len(logits), device=x.device), labels.flatten()] - logits.logsumexp(-1)


def entropy(x, weight, bias, labels):
    logits = F.linear(x, weight)
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def distilled(x, weight, bias, labels):
    teacher = F.linear(x.detach().flip(-1), weight.detach()).log_softmax(-1)
    return F.kl_div(F.linear(x, weight).log_softmax(-1), teacher, log_target=True, reduction="sum")


def nearest(x, weight, bias, labels):
    return (bias - x @ weight.T).min(-1).values


def arguments(device, dtype=torch.float32, length=LENGTH):
    floats = torch.randn(BATCH, length, WIDTH), torch.randn(WORDS, WIDTH) / 4, torch.randn(WORDS)
    labels = torch.randint(WORDS, (BATCH, length), device=device)
    return [*(each.to(device, dtype).requires_grad_() for each in floats), labels]


def step(fn, given):
    result = fn(*given)
    gradient = torch.linspace(0.3, 1.7, result.numel(), device=result.device).view_as(result).to(result.dtype)
    gradients = torch.autograd.grad(result, given[:3], gradient, allow_unused=True)
    return [result.detach(), *(each for each in gradients if each is not None)]


def errors(results, exact):
    return [((ours.double() - right).norm() / right.norm()).item() for ours, right in zip(results, exact, strict=True)]


LOSSES = [plain, capped_smoothed_and_ignored, shifted, classes_second, log_probabilities, by_logsumexp]


@pytest.mark.parametrize("fn", [*LOSSES, entropy, distilled])
def test_a_step_matches_eager_and_holds_no_whole_logits(fn, device):
    given = arguments(device)
    compiled = torch.compile(fn, backend="fusile", fullgraph=True)
    assert max(errors(step(compiled, given), [each.double() for each in step(fn, given)])) < 2e-5
    assert peak_of(lambda: step(compiled, given), device) < 0.7 * LOGIT_BYTES


@pytest.mark.parametrize("matmul", ["auto", "aten"])
def test_16_bits_are_about_as_accurate_as_in_eager(matmul, device):
    given = arguments(device, torch.bfloat16)
    exact = step(plain, [each.detach().float().requires_grad_() for each in given[:3]] + given[3:])
    compiled = torch.compile(plain, backend="fusile", options={"matmul": matmul})
    for ours, eagers in zip(errors(step(compiled, given), exact), errors(step(plain, given), exact), strict=True):
        assert ours <= 1.5 * eagers + 1e-6
    assert peak_of(lambda: step(compiled, given), device) < 0.7 * LOGIT_BYTES / 2


def test_a_dynamic_length_may_leave_chunks_empty(device):
    compiled_graphs = []
    compiled = torch.compile(shifted, backend=Watched(compiled_graphs.append), fullgraph=True)
    for length in (LENGTH, 100, 2):
        given = arguments(device, length=length)
        for each in (given[0], given[3]):
            torch._dynamo.maybe_mark_dynamic(each, 1)
        assert max(errors(step(compiled, given), step(shifted, given))) < 2e-5
        assert peak_of(lambda given=given: step(compiled, given), device) < 0.7 * LOGIT_BYTES
        assert len(compiled_graphs) == 2 or length == 2


@pytest.mark.parametrize("fn", [log_probabilities, nearest])
def test_inference_is_chunked_too(fn, device):
    given = arguments(device)
    compiled = torch.compile(fn, backend="fusile")
    with torch.no_grad():
        torch.testing.assert_close(compiled(*given), fn(*given))
        assert peak_of(lambda: compiled(*given), device) < 0.7 * LOGIT_BYTES


def returned(x, weight, bias, labels):
    logits = F.linear(x, weight).flatten(0, 1)
    return logits + F.cross_entropy(logits, labels.flatten())


def centred_on_all(x, weight, bias, labels):
    logits = F.linear(x, weight)
    return (logits - logits.mean()).square().mean(-1)


@pytest.mark.parametrize("fn", [returned, centred_on_all])
def test_what_needs_the_whole_product_is_still_right(fn, device):
    given = arguments(device, length=350)
    assert max(errors(step(torch.compile(fn, backend="fusile"), given), step(fn, given))) < 1e-4


def test_a_label_out_of_range_raises():
    given = arguments("cpu")
    given[3][-1, -1] = WORDS
    with pytest.raises(IndexError):
        torch.compile(plain, backend="fusile")(*given)
