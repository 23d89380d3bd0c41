"""The tensors that transformers holds in float32 when it loads a model in a narrower type.

Each entry is a list of regular expressions, of which one must be found in the name. The lists have transformers'
`_keep_in_fp32_modules_strict` and `_keep_in_fp32_modules`, the tensors that a model's code creates in float32, and the
names that all these have in published files. tests/index/test_keep_float32.py compares them with transformers.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

#: A router's bias, whose small differences choose the experts. It is kept in any model.
_BIAS = "e_score_correction_bias expert_bias"
_ROUTER = "gate.weight"

#: Kept in every narrow type, by `model_type`.
_ALWAYS = {
    "apertus1p5": "audio_tokenizer vision_tokenizer",
    "axk1 axk2 deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 dots3_note ernie4_5_moe ernie4_5_vl_moe "
    "exaone_moe glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa hy_v3 minicpm5_moe nemotron_h param2moe sarvam_mla "
    "sarvam_moe solar_open unlimited_ocr": _ROUTER,
    "bailing_hybrid": f"{_ROUTER} A_log conv1d dt_bias",
    "beam mimo_v2_flash": "mlp.gate.weight",
    "clvp": "inv_freq",
    "cohere_asr_v2": "alignment_head aux_ctc",
    "d_fine deimv2 rt_detr_v2": "_points_scale",
    "deepseek_v4": r"attn_hc ffn_hc hc_head hc_attn_ hc_ffn_ sinks attn_sink position_bias \.ape$ \.gate\.bias norm",
    "dots3_note": "router_bias",
    "ergo": "embed_tokens tok_embeddings norm _residual_gate _residual.scale mlp.gate.linear.weight gate_kernel "
    "router_bias",
    "esmfold2": "boundaries distogram_head fourier log_delta norm.bias norm.weight norm_mix norm_single norm_start",
    "flint": f"{_ROUTER} sinks softmax_offset",
    "glm5_next": f"{_ROUTER} A_log conv1d dt_bias (attn_hc|ffn_hc|hc_attn|hc_ffn).(base|scale)",
    "gradium_phonon_tts pocket_tts": "freqs latent_mean latent_std emb_mean emb_std",
    "granite_speech5_ctc granite_speech5_encoder": "conv.norm",
    "hunyuan_v1_moe": "gate.wg",
    "hy_v4 hy_v4_vl": "(?<!linear_)gate.weight base fn k_norm learnable_sink_param lm_head scale sinks weights_proj",
    "inkling_mm_model inkling_text": "(attn|k|v|mlp)_sconv gate.global_scale mlp.gate.bias",
    "inkling2 inkling2_loop": r"mlp.gate.(weight|bias) (attention|mlp|final)_input attn_res\. "
    "post_(attention|mlp)_convolution (attn|mlp)_sconv sconv.conv1d sconv.weight$",
    "inkling2_loop": "message_input cross_pass_(kv_)?queries (forget|message)_gate_proj (forget|gain)_weight",
    "kimi_linear": f"{_ROUTER} dt_bias",
    "kyutai_speech_to_text": "codec_model",
    "mimi": "codebook.initialized",
    "mistral_large4": r"(mlp|\d)\.gate\.weight rotary_emb lerope",
    "muse_spark": "mlp.gate.weight post_(attention|feedforward)_residual_gate",
    "nemo_speechlm": r"audio_tower multi_modal_projector perception\.(encoder|proj)",
    "olmo_hybrid zamba": "A_log",
    "openai_privacy_filter": "sinks",
    "reformer": "position_embeddings.weights",
    "slanext": "structure_attention_cell structure_generator",
    "voxtral": "embed_positions",
    "wav2vec2-conformer": "quantizer.codevectors",
    "zaya": "balancing_biases",
}
#: Kept unless the type is bfloat16, since they need its range.
_UNLESS_BFLOAT16 = {
    "afmoe gpt_oss": "norm",
    "axk2 deepseek_v32 glm_moe_dsa mistral_large4": "indexer.weights_proj",
    "blip-2": "qformer query_tokens",
    "deepseek_v4": "compressor.(indexer.)?(kv_proj|gate_proj|wkv|wgate) indexer.(scorer.)?weights_proj",
    "inkling2_loop": "_message_gate.down_proj controllers.*down_weight",
    "instructblip instructblipvideo": "query_tokens",
    "longcat_flash": "classifier.weight",
    "mt5 pop2piano t5 udop umt5": "wo",
    "rwkv": "time_decay time_first",
}
#: Those of `_UNLESS_BFLOAT16` whose names give their model away, for tensors that come with no config.
_RECOGNISABLE = r"DenseReluDense\.wo\. attention\.time_(decay|first)$"


def kept_in_float32(names: Collection[str], config: Mapping[str, Any] | None, dtype: str) -> set[str]:
    """The names that a cast to the narrow type `dtype` must leave alone, in the model that has this config."""
    model_types = set(_model_types(config or {}))
    tables = [_ALWAYS] if dtype == "bfloat16" else [_ALWAYS, _UNLESS_BFLOAT16]
    lists = [_BIAS, *(each for table in tables for key, each in table.items() if model_types & set(key.split()))]
    if not model_types and dtype != "bfloat16":
        lists.append(_RECOGNISABLE)
    kept = set(filter(re.compile("|".join(" ".join(lists).split())).search, names))
    if not model_types:  # most routers that have such a bias also keep their weight
        routers = {name.removesuffix("e_score_correction_bias") + "weight" for name in kept}
        kept |= {name for name in routers.intersection(names) if name.endswith(_ROUTER)}
    return kept


def _model_types(config: Mapping[str, Any]) -> Iterator[str]:
    """The types of a model and of its parts. A model's text part counts as the model too."""
    parts = [config]
    for part in parts:
        parts += [value for value in part.values() if isinstance(value, Mapping)]
        if isinstance(model_type := part.get("model_type"), str) and model_type:
            yield from (model_type, model_type.removesuffix("_text"))
