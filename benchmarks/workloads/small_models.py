"""Small random configurations of transformers' architectures, with inputs for each."""

import inspect
import random

import torch
import transformers as hf

FAMILIES = {
    "text": "albert bart bert bloom codegen cohere convbert deberta-v2 distilbert electra falcon fnet gemma2 "
    "gemma3_text gpt2 gpt_bigcode gpt_neo gpt_neox gptj llama mistral modernbert mpnet mpt olmo2 opt phi phi3 qwen2 "
    "qwen3 roberta roformer stablelm starcoder2 t5 xlnet",
    "vision": "beit clip_vision_model convnext convnextv2 dinov2 efficientnet focalnet mobilenet_v2 poolformer regnet "
    "resnet segformer siglip_vision_model swin swinv2 vit",
    "audio": "audio-spectrogram-transformer hubert speech_to_text wav2vec2 wav2vec2-conformer wavlm whisper",
    "mixture of experts": "deepseek_v3 gpt_oss granitemoe llama4_text mixtral olmoe qwen2_moe qwen3_moe "
    "switch_transformers",
    "state space": "falcon_mamba jamba mamba mamba2 recurrent_gemma rwkv",
}
FAMILIES = {family: names.split() for family, names in FAMILIES.items()}

WORDS, PIXELS, BANDS = 200, 32, 16


def _sizes(dice):
    """Under each name that some configuration has for them."""
    heads, depth = dice.choice([2, 4]), dice.choice([16, 32])
    width = heads * depth
    by_names = {
        "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim attention_hidden_size lru_width "
        "output_hidden_size pooler_hidden_size": width,
        "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": heads,
        "head_dim d_kv d_head query_pre_attn_scalar": depth,
        "num_key_value_heads": dice.choice([1, 2]),
        "intermediate_size intermediate_size_mlp d_ff d_inner ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim "
        "moe_intermediate_size shared_expert_intermediate_size conv_channels": 16 * dice.randint(4, 9),
        "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers": 2,
        "num_local_experts num_experts n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "vocab_size": WORDS,
        "pad_token_id": 0,
        "bos_token_id eos_token_id decoder_start_token_id": 1,
        "sliding_window local_attention window_size attention_window_size attention_chunk_size": 8,
        "image_size": PIXELS,
        "patch_size": 4,
        "num_mel_bins input_feat_per_channel": BANDS,
        "use_cache": False,
    }
    return {name: value for names, value in by_names.items() for name in names.split()}


_STAGES = {"depths": [1, 2], "hidden_sizes": [32, 48], "num_stages": 2}
_WINDOWS = {"depths": [2, 1], "embed_dim": 32, "num_heads": [2, 4], "window_size": 4}
_WAVES = {"conv_dim": [32, 32], "conv_stride": [5, 2], "conv_kernel": [10, 3], "num_conv_pos_embeddings": 16}
_PARTICULARS = {
    "codegen": {"n_embd": 64, "n_head": 4, "rotary_dim": 8},
    "gptj": {"rotary_dim": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "convnext": _STAGES,
    "convnextv2": _STAGES,
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.2, "hidden_dim": 320},
    "focalnet": {"depths": [1, 1], "embed_dim": 32, "focal_levels": [2, 2], "focal_windows": [3, 3]},
    "mobilenet_v2": {"depth_multiplier": 0.25},
    "poolformer": {**_STAGES, "num_encoder_blocks": 2},
    "regnet": {**_STAGES, "groups_width": 16},
    "resnet": _STAGES,
    "segformer": {**_STAGES, "num_encoder_blocks": 2, "num_attention_heads": [1, 2], "sr_ratios": [2, 1]},
    "swin": _WINDOWS,
    "swinv2": _WINDOWS,
    "audio-spectrogram-transformer": {"max_length": 48},
    **dict.fromkeys(["hubert", "wav2vec2", "wav2vec2-conformer", "wavlm"], _WAVES),
    "whisper": {"max_source_positions": 24},
    "deepseek_v3": {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 32}
    | {"qk_rope_head_dim": 16, "head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
    | {"num_attention_heads": 2, "num_key_value_heads": 2},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 16, "chunk_size": 8},
    "recurrent_gemma": {"num_hidden_layers": 3},
}


def _inputs(name, model, batch, length):
    tokens = torch.randint(2, WORDS, (batch, length))
    decoding = {"decoder_input_ids": tokens[:, :5]} if model.config.is_encoder_decoder else {}
    if name in FAMILIES["vision"]:
        return {"pixel_values": torch.randn(batch, 3, PIXELS, PIXELS)}
    if name in FAMILIES["audio"]:
        spectra = {"whisper": (BANDS, 48), "speech_to_text": (48, BANDS), "audio-spectrogram-transformer": (48, BANDS)}
        return {model.main_input_name: torch.randn(batch, *spectra.get(name, [20 * length]))} | decoding
    lengths = length - 3 * torch.arange(batch)[:, None]
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    return (
        {"input_ids": tokens}
        | decoding
        | ({"attention_mask": (torch.arange(length) < lengths).long()} if takes_mask else {})
    )


def build(name, device, seed):
    """A model in evaluation mode, and its keyword inputs."""
    dice = random.Random(f"{name} {seed}")
    torch.manual_seed(seed)
    kind = hf.CONFIG_MAPPING[name]
    known = inspect.signature(kind).parameters
    sizes = {key: value for key, value in _sizes(dice).items() if key in known}
    model = hf.AutoModel.from_config(kind(**sizes | _PARTICULARS.get(name, {}))).eval()
    with torch.no_grad():
        # Many start as zeros or ones, which would hide what they are multiplied with, and make experts tie.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    inputs = _inputs(name, model, dice.choice([2, 3]), dice.randint(11, 19))
    return model.to(device), {key: value.to(device) for key, value in inputs.items()}
