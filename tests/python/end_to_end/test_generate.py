"""transformers' `generate` with a static cache."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM


@torch.no_grad()
@pytest.mark.parametrize("implementation", ["eager", "sdpa", "flex_attention"])
def test_each_implementation_of_attention_generates_eagers_tokens(implementation, device):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        num_hidden_layers=2, vocab_size=500, initializer_range=0.2, attn_implementation="eager", **sizes
    )
    model, prompts = LlamaForCausalLM(config).eval().to(device), torch.randint(3, 500, (2, 20)).to(device)
    settings = {"max_new_tokens": 16, "do_sample": False, "cache_implementation": "static", "disable_compile": True}
    settings |= {
        "attention_mask": (torch.arange(20) >= torch.tensor([[5], [0]])).to(device, torch.long),
        "pad_token_id": 0,
    }
    expected = model.generate(prompts, **settings)
    model.set_attn_implementation(implementation)
    assert model.config._attn_implementation == implementation
    model.forward = torch.compile(model.forward, backend="fusile")
    assert torch.equal(model.generate(prompts, **settings), expected)
