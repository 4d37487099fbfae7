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


def by_einsum(x, weight, bias, labels):
    return F.cross_entropy(torch.einsum("btd,vd->btv", x, weight).flatten(0, 1), labels.flatten())


def frozen_and_shifted(x, weight, bias, labels):
    return F.linear(x[:, :-1], weight.detach()).log_softmax(-1).gather(-1, labels[:, 1:, None])


def frozen_with_batched_bias(x, weight, bias, labels):
    logits = torch.baddbmm(bias.detach(), x, weight.detach().T.expand(BATCH, -1, -1))
    return logits.logsumexp(-1)


def low_rank_adapter(x, weight, bias, labels):
    logits = F.linear(x, weight.detach()) + 2 * F.linear(x[..., :4].tanh(), weight[:, :4])
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def banned_tokens(x, weight, bias, labels):
    logits = F.linear(x, weight)
    logits[..., -5:] = -1e9
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten() % 1000)


def smoothed_by_scatter(x, weight, bias, labels):
    logs = F.linear(x, weight).log_softmax(-1)
    return -(torch.full_like(logs, 0.1 / WORDS).scatter_(-1, labels[..., None], 0.9) * logs).sum(-1)


def one_hot(x, weight, bias, labels):
    return -(F.one_hot(labels, WORDS) * F.linear(x, weight).log_softmax(-1)).sum(-1)


def sequence_by_sequence(x, weight, bias, labels):
    logits = F.linear(x, weight)
    return logits.gather(-1, labels[..., None])[..., 0] - torch.stack([each.logsumexp(-1) for each in logits])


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
BATCHED = [by_einsum, frozen_and_shifted, frozen_with_batched_bias]
BY_HAND = [low_rank_adapter, banned_tokens, smoothed_by_scatter, one_hot, sequence_by_sequence]


@pytest.mark.parametrize("fn", [*LOSSES, *BATCHED, *BY_HAND, entropy, distilled])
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


@pytest.mark.parametrize("lengths", [(100, LENGTH, 20, LENGTH - 60), (20, LENGTH), (LENGTH, 100, 20)])
def test_each_call_is_chunked_or_not_by_its_own_length(lengths, device):
    functions = []
    compiled = torch.compile(shifted, backend=Watched(functions.append), fullgraph=True)
    for length in lengths:
        given = arguments(device, length=length)
        for each in (given[0], given[3]):
            torch._dynamo.mark_dynamic(each, 1)
        assert max(errors(step(compiled, given), step(shifted, given))) < 2e-5
        assert peak_of(lambda given=given: step(compiled, given), device) < 0.7 * LOGIT_BYTES
    first, _, second, _ = (len(function.steps) for function in functions)
    short, long = (first, second) if lengths[0] < LENGTH else (second, first)
    assert 2 * short < long


def test_inference_is_chunked_once_a_dynamic_length_has_grown(device):
    compiled = torch.compile(frozen_and_shifted, backend="fusile")
    with torch.no_grad():
        for length in (4, 6, LENGTH):
            given = arguments(device, length=length)
            torch.testing.assert_close(compiled(*given), frozen_and_shifted(*given))
        assert peak_of(lambda: compiled(*given), device) < 0.7 * LOGIT_BYTES


def test_returned_logits_are_compiled_once_for_all_lengths(device):
    functions = []
    compiled = torch.compile(F.linear, backend=Watched(functions.append))
    with torch.no_grad():
        for length in (100, LENGTH):
            x, weight, *_ = arguments(device, length=length)
            torch._dynamo.mark_dynamic(x, 1)
            compiled(x, weight)
    assert len(functions) == 1


def test_rows_that_depend_on_data_may_leave_chunks_empty(device):
    def of_chosen_rows(x, weight, bias, labels):
        is_chosen = labels >= 0
        return F.cross_entropy(F.linear(x[is_chosen], weight), labels[is_chosen])

    compiled = torch.compile(of_chosen_rows, backend="fusile", fullgraph=True)
    given = arguments(device)
    for length in (LENGTH, 100, 1):
        given[3][:, length:] = -100
        assert max(errors(step(compiled, given), step(of_chosen_rows, given))) < 2e-5
        assert peak_of(lambda: step(compiled, given), device) < 0.7 * LOGIT_BYTES


@pytest.mark.parametrize("length", [666, 682, 1364])
@pytest.mark.parametrize("fn", [plain, frozen_and_shifted])
def test_uneven_chunks_are_held_one_at_a_time(fn, length):
    given = arguments("cpu", length=length)
    compiled = torch.compile(fn, backend="fusile")
    step(compiled, given)
    assert peak_of(lambda: step(compiled, given), "cpu") < 0.23 * 4 * BATCH * length * WORDS


def several_log_probabilities(x, weight, bias, labels):
    return F.linear(x, weight).log_softmax(-1).gather(-1, torch.stack([labels, labels // 2, labels], -1))


@pytest.mark.parametrize("fn", [plain, several_log_probabilities])
def test_a_deep_product_is_cut_into_few_chunks_of_whole_waves(fn, device):
    """Its backward is too deep to run as attention's."""
    width, words = (1024, 110_003) if device == "cuda" else (520, WORDS)
    floats = torch.randn(BATCH, LENGTH, width), torch.randn(words, width) / width**0.5, torch.zeros(words)
    given = [*(each.to(device).requires_grad_() for each in floats), torch.randint(words, (BATCH, LENGTH)).to(device)]
    compiled = torch.compile(fn, backend="fusile")
    assert max(errors(step(compiled, given), step(fn, given))) < 2e-5
    assert peak_of(lambda: step(compiled, given), device) < 0.7 * 4 * BATCH * LENGTH * words + given[1].nbytes


@pytest.mark.parametrize("fn", [log_probabilities, frozen_and_shifted, nearest])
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
