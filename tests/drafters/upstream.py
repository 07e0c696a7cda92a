"""Saves random drafters in each published checkpoint format, with the upstream code for that format as the oracle.

Each `make_*` function saves a drafter into a folder, and returns its reference: a function of the target's hidden
states, the tokens so far and our draft tokens. It gives upstream's logits for each draft position, over the target's
vocabulary. The upstream packages are slow to import, so each is imported when it is first used.
"""

import json
import sys
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad, softplus

from tests.checkpoints import VOCAB, edit_config, oracle, save_model

HIDDEN_SIZE = 64
HEAD_DIM = 12
MASK_TOKEN = 7
TARGET = {"family": "qwen3", "num_hidden_layers": 6, "hidden_size": HIDDEN_SIZE}  # arguments of the `tiny` fixture
LAYER_CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": 44,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD_DIM,
    "num_hidden_layers": 2,
}
SLIDING_WINDOW = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 19,
    "use_sliding_window": True,
}
REDUCED_VOCABULARY = torch.arange(2, VOCAB, 3)


def _randomize(model):
    """Randomises the norms too: left at 1, they would hide a loader that ignored them."""
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.normal_(1, 0.3)
        else:
            parameter.data.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
    return model.eval()


def _save_tensors(folder, tensors):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, Path(folder, "model.safetensors"))


def _save(folder, config, tensors):
    Path(folder, "config.json").write_text(json.dumps(config))
    _save_tensors(folder, tensors)


def _to_target_vocab(logits):
    if logits.shape[1] == VOCAB:
        return logits
    return torch.full((len(logits), VOCAB), -torch.inf).index_copy(1, REDUCED_VOCABULARY, logits)


def dflash_reference(model, target):
    """The reference for a model of the `dflash` package. `target` is the transformers model that it drafts for."""
    import dflash.model

    def reference(hidden_states, tokens, draft_tokens):
        block = torch.tensor([[tokens[-1]] + [model.mask_token_id] * (model.block_size - 1)])
        embedding_scale = model.config.dflash_config.get("input_embedding_scale", 1)
        hidden = model(
            position_ids=torch.arange(len(tokens) - 1 + model.block_size)[None],
            noise_embedding=target.get_input_embeddings()(block) * embedding_scale,
            target_hidden=dflash.model.extract_context_feature(hidden_states, model.target_layer_ids),
        )[:, 1:]
        if not isinstance(model, dflash.model.DFlash2DraftModel):
            return model.compute_logits(hidden, target.lm_head)[0]
        with patch.object(dflash.model, "_sample_probs", lambda probabilities: probabilities.argmax(-1)):
            _, candidates, probabilities = model.propose(hidden, block[:, 0], target.lm_head, 1.0)
        return torch.zeros(hidden.shape[1], VOCAB).scatter(1, candidates[0], probabilities[0]).log()

    return reference


def _dflash_model(architecture="DFlashDraftModel", layer_config=None, **dflash_config):
    import dflash.model

    config = transformers.Qwen3Config(
        **LAYER_CONFIG | (layer_config or {}),
        num_target_layers=TARGET["num_hidden_layers"],
        block_size=5,
        dflash_config={"mask_token_id": MASK_TOKEN} | dflash_config,
    )
    config.architectures = [architecture]
    return _randomize(getattr(dflash.model, architecture)(config))


def make_dflash(folder, target, **options):
    model = _dflash_model(**options)
    model.save_pretrained(folder)
    tensors = load_file(Path(folder, "model.safetensors"))
    as_published = {name.replace("codebook.weight", "codebook"): tensor for name, tensor in tensors.items()}
    _save(folder, model.config.to_dict(), as_published)
    return dflash_reference(model, oracle(target))


def _add_laguna_attention(layer):
    """Hooks in a per-head softplus gate on the attention's output, and the input norm on its context."""
    attention = layer.self_attn
    attention.g_proj = torch.nn.Linear(HIDDEN_SIZE, LAYER_CONFIG["num_attention_heads"], bias=False)
    gates = []

    def before_attention(module, args, kwargs):
        gates.append(softplus(module.g_proj(kwargs["hidden_states"])))
        return (), kwargs | {"target_hidden": layer.input_layernorm(kwargs["target_hidden"])}

    def before_output_projection(module, args):
        return args[0] * gates.pop().repeat_interleave(HEAD_DIM, -1)

    attention.register_forward_pre_hook(before_attention, with_kwargs=True)
    attention.o_proj.register_forward_pre_hook(before_output_projection)


def make_laguna(folder, target):
    """Laguna's drafter has no code that can be installed, so this adds what its description says to DFlash's."""
    layer_config = SLIDING_WINDOW | {"layer_types": ["sliding_attention"] * 2}
    model = _dflash_model(layer_config=layer_config, target_layer_ids=[0, 5])
    model.aux_hidden_norms = torch.nn.ModuleList(torch.nn.RMSNorm(HIDDEN_SIZE, 1e-6) for _ in range(2))

    def norm_each_tap(module, args):
        taps = args[0].chunk(2, -1)
        return torch.cat([norm(tap) for norm, tap in zip(model.aux_hidden_norms, taps, strict=True)], -1)

    model.fc.register_forward_pre_hook(norm_each_tap)
    for layer in model.layers:
        _add_laguna_attention(layer)

    tensors = _randomize(model).state_dict()
    for prefix in ("layers.0.self_attn.", "layers.1.self_attn."):
        tensors[f"{prefix}qkv_proj.weight"] = torch.cat([tensors.pop(f"{prefix}{x}_proj.weight") for x in "qkv"])
    config = model.config.to_dict() | {"architectures": ["DFlashLagunaForCausalLM"], "model_type": "laguna"}
    _save(folder, config, tensors)
    reference = dflash_reference(model, oracle(target))
    return lambda hidden_states, *arguments: reference(hidden_states.of_engines, *arguments)


def _speculators_model(architecture, target, layer_config, **options):
    """Returns a model of the `speculators` package, its config.json, and the tensors of its checkpoint."""
    sys.modules.setdefault("speculators.train.data", MagicMock())  # its data loader needs many more packages
    import speculators

    layer_config._attn_implementation = "eager"
    config = getattr(speculators, f"{architecture}SpeculatorConfig")(transformer_layer_config=layer_config, **options)
    model = _randomize(getattr(speculators, f"{architecture}DraftModel")(config))
    model.embed_tokens.weight.data = oracle(target).get_input_embeddings().weight.data
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("embed_tokens")}
    if options["draft_vocab_size"] < VOCAB:
        tensors["d2t"] = REDUCED_VOCABULARY - torch.arange(len(REDUCED_VOCABULARY))
    return model, json.loads(config.to_json_string()), tensors


def make_dspark(folder, target, deepspec_format=False):
    """After each call, the reference's attribute `confidences` has the output of upstream's confidence head."""
    taps = [1, 6, 3]
    block_size = 4
    options = {
        "draft_vocab_size": VOCAB if deepspec_format else len(REDUCED_VOCABULARY),
        "block_size": block_size,
        "mask_token_id": MASK_TOKEN,
        "markov_rank": 6,
    }
    layer_config = transformers.Qwen3Config(**LAYER_CONFIG)
    model, config, tensors = _speculators_model(
        "DSpark", target, layer_config, aux_hidden_state_layer_ids=taps, **options
    )
    if deepspec_format:
        config = config["transformer_layer_config"] | options | {"target_layer_ids": [tap - 1 for tap in taps]}
        config |= {"architectures": ["Qwen3DSparkModel"], "enable_confidence_head": True}
    _save(folder, config, tensors)

    def reference(hidden_states, tokens, draft_tokens):
        # Upstream has only a training pass, so the sequence is padded and its last token made the only anchor.
        input_ids = torch.tensor([tokens + [0] * (block_size + 1)])
        hidden_states = hidden_states if deepspec_format else hidden_states.of_engines
        tap_states = pad(torch.cat([hidden_states[tap] for tap in taps], -1), (0, 0, 0, block_size + 2))
        is_anchor = (torch.arange(input_ids.shape[1]) == len(tokens) - 1)[None]
        hidden, logits, *_ = model._backbone_forward(
            tap_states, input_ids, is_anchor, tap_states[..., :HIDDEN_SIZE], input_ids * 0, max_anchors=1
        )
        previous = torch.tensor([([tokens[-1], *draft_tokens] + [0] * block_size)[:block_size]])
        features = torch.cat([hidden, model.markov_head.prev_embeddings(previous)], -1)
        reference.confidences = model.confidence_head(features).sigmoid()[0]
        logits = logits + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden)
        return _to_target_vocab(logits[0])

    return reference


def make_eagle(folder, target, specforge_format=False, taps=None, qwen=False, **options):
    config_class = transformers.Qwen3Config if qwen else transformers.LlamaConfig
    layer_config = config_class(**LAYER_CONFIG | {"num_hidden_layers": 1})
    options |= {"draft_vocab_size": len(REDUCED_VOCABULARY), "eagle_aux_hidden_state_layer_ids": taps}
    model, config, tensors = _speculators_model("Eagle3", target, layer_config, **options)
    if specforge_format:
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        config = config["transformer_layer_config"] | {"architectures": ["LlamaForCausalLMEagle3"]}
        config["draft_vocab_size"] = len(REDUCED_VOCABULARY)
        if taps:
            config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]}
    _save(folder, config, tensors)

    logits_by_pass = []
    model.lm_head.register_forward_hook(lambda module, args, output: logits_by_pass.append(output[0]))
    default_taps = (2, 3, 3)  # for a target of 6 layers

    def reference(hidden_states, tokens, draft_tokens):
        input_ids = torch.tensor([tokens[1:] + draft_tokens])
        tap_states = torch.cat([hidden_states.of_engines[tap] for tap in taps or default_taps], -1)
        logits_by_pass.clear()
        model(pad(tap_states, (0, 0, 0, len(draft_tokens))), input_ids, input_ids * 0, ttt_steps=len(draft_tokens))
        return _to_target_vocab(torch.stack([logits[len(tokens) - 2] for logits in logits_by_pass]))

    return reference


def make_eagle_named_as_llama(folder, target):
    reference = make_eagle(folder, target, specforge_format=True)
    edit_config(folder, architectures=["LlamaForCausalLM"])
    return reference


def make_dflash_named_as_llama(folder, target):
    reference = make_dflash(folder, target)
    edit_config(folder, model_type="llama")
    return reference


def make_deepseek_eagle(folder, target, q_lora_rank=24, use_aux_hidden_state=True):
    """vLLM's code for it can't run here, so this puts transformers' DeepSeek layer together as that code does."""
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    sizes = {"q_lora_rank": q_lora_rank, "kv_lora_rank": 20, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8}
    sizes |= {"v_head_dim": 10, "num_key_value_heads": 4, "num_hidden_layers": 1}
    sizes = {key: value for key, value in LAYER_CONFIG.items() if key != "head_dim"} | sizes
    config = transformers.DeepseekV3Config(**sizes, attn_implementation="sdpa")
    model = torch.nn.Module()
    model.midlayer = layer = deepseek.DeepseekV3DecoderLayer(config, 0)
    for name in ("kv_a_proj_with_mqa", "q_a_proj" if q_lora_rank else "q_proj"):
        outputs = getattr(layer.self_attn, name).out_features
        setattr(layer.self_attn, name, torch.nn.Linear(2 * HIDDEN_SIZE, outputs, bias=False))
    layer.hidden_norm = torch.nn.RMSNorm(HIDDEN_SIZE, 1e-6)
    model.norm = torch.nn.RMSNorm(HIDDEN_SIZE, 1e-6)
    model.fc = torch.nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE, bias=False)
    options = {"eagle_aux_hidden_state_layer_ids": [0, 3], "use_aux_hidden_state": use_aux_hidden_state}
    names = {"architectures": ["Eagle3DeepseekV2ForCausalLM"], "model_type": "kimi_k2", "eagle_config": options}
    _save(folder, sizes | names, _randomize(model).state_dict())
    target_model = oracle(target)

    def reference(hidden_states, tokens, draft_tokens):
        tapped = torch.cat([hidden_states[1], hidden_states[4]], -1)
        states = model.fc(tapped) if use_aux_hidden_state else hidden_states[-1]
        for num_drafts in range(len(draft_tokens)):
            embedded = target_model.model.embed_tokens(torch.tensor([tokens[1:] + draft_tokens[:num_drafts]]))
            rope = deepseek.DeepseekV3RotaryEmbedding(config)(embedded, torch.arange(states.shape[1])[None])
            inputs = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], -1)
            output = states + layer.self_attn(inputs, position_embeddings=rope, attention_mask=None)[0]
            output = output + layer.mlp(layer.post_attention_layernorm(output))
            states = torch.cat([states, output[:, -1:]], dim=1)
        return target_model.lm_head(model.norm(states[0, -len(draft_tokens) :]))

    return reference


def make_mtp(folder, family):
    """Saves a two-layer target that includes an MTP layer. The reference is transformers' `MtpLayer`.

    It is made from a three-layer model, whose last layer is renamed to become the MTP layer.
    """
    from transformers.modeling_layers import MtpLayer

    is_qwen = family.startswith("qwen")
    layer_types = ["linear_attention", "full_attention", "full_attention"]
    changes = {"layer_types": layer_types} if is_qwen else {}
    is_sparse = family == "deepseek_v32"
    if is_sparse:  # our drafter has no indexer, which is exact until a context passes index_topk
        changes = {"index_topk": 1024}
    three_layers = oracle(save_model(folder, family, dtype=torch.float32, **changes)).model
    last_layer = three_layers.layers[2]
    mtp = _randomize(MtpLayer(three_layers.config, type(last_layer), type(three_layers.norm), 2))
    mtp.mtp_block = last_layer

    tensors = load_file(Path(folder, "model.safetensors"))
    if is_qwen:
        for name in [name for name in tensors if "layers.2." in name]:
            tensors["mtp.layers.0." + name.split("layers.2.")[1]] = tensors.pop(name)
        names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"]
        edit_config(folder, num_hidden_layers=2, mtp_num_hidden_layers=1, layer_types=layer_types[:2])
    else:
        names = [f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
        edit_config(folder, num_hidden_layers=2, num_nextn_predict_layers=1)
    if is_sparse:
        edit_config(folder, layer_types=None, mlp_layer_types=None)
    for name, module in zip(names, (mtp.enorm, mtp.hnorm, mtp.eh_proj, mtp.post_norm), strict=True):
        tensors[f"{name}.weight"] = module.weight.data
    _save_tensors(folder, tensors)
    target = oracle(folder)

    def reference(hidden_states, tokens, draft_tokens):
        states = hidden_states[-1]
        for num_drafts in range(len(draft_tokens)):
            embedded = three_layers.embed_tokens(torch.tensor([tokens[1:] + draft_tokens[:num_drafts]]))
            positions = torch.arange(states.shape[1])[None]
            rope = three_layers.rotary_emb(embedded, positions.expand(3, 1, -1) if "3_5" in family else positions)
            mask = torch.arange(states.shape[1] + 1)[None] if is_sparse else None  # an indexer's counts of tokens
            output = mtp(embedded, states, rope, mask, positions, None)
            states = torch.cat([states, output[:, -1:]], dim=1)
        return target.lm_head(states[0, -len(draft_tokens) :])

    return reference


_DFLASH2_SIZES = {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 6, "selector_top_k": 5}
_SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 2.0}
# Each takes a folder to save into and the folder of a `TARGET`, and returns the reference.
DRAFTER_FORMATS = {
    "dflash": partial(make_dflash, target_layer_ids=[4, 0, 5]),
    "dflash, with default taps and a window": partial(make_dflash, layer_config=SLIDING_WINDOW, **_SCALES),
    "dflash, causal and with biases": partial(make_dflash, layer_config={"is_causal": True, "attention_bias": True}),
    "dflash2": partial(make_dflash, architecture="DFlash2DraftModel", **_DFLASH2_SIZES),
    "laguna": make_laguna,
    "dspark": make_dspark,
    "dspark, from DeepSpec": partial(make_dspark, deepspec_format=True),
    "eagle": partial(make_eagle, taps=[1, 2, 5], fc_norm=True, norm_before_residual=True, qwen=True),
    "eagle, with more norms": partial(make_eagle, taps=[0, 4], norm_before_fc=True, norm_output=True),
    "eagle, from SpecForge": partial(make_eagle, specforge_format=True, taps=[1, 2, 6]),
    "eagle, from its authors": make_eagle_named_as_llama,
    "eagle, with MLA": make_deepseek_eagle,
    "eagle, with MLA and no fc": partial(make_deepseek_eagle, q_lora_rank=None, use_aux_hidden_state=False),
    "dflash, said to have Llama's layers": make_dflash_named_as_llama,
    "eagle, with default taps": partial(make_eagle, specforge_format=True),
}
