"""Random drafters, saved in their published layouts, each with what its makers' code makes of a sequence.

A maker takes a folder and the target's. It returns a function from the target's hidden states, the tokens and our
drafts to the logits of each draft, over the target's vocabulary.
"""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import dflash.model
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from tests.checkpoints import VOCAB, edit_config, oracle, save_model

sys.modules.setdefault("speculators.train.data", MagicMock())  # its loader of data sets needs many more packages
import speculators  # noqa: E402

TARGET = {"family": "qwen3", "num_hidden_layers": 6, "hidden_size": 64}
LAYER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 44,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "num_hidden_layers": 2,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 19, "use_sliding_window": True}
KEPT = torch.arange(2, VOCAB, 3)  # a reduced vocabulary


def randomized(model):
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(*((1, 0.3) if "norm" in name else (0, 1.5 / parameter.shape[-1] ** 0.5)))
    return model.eval()


def _save(folder, config, tensors):
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, Path(folder, "model.safetensors"))


def _widened(logits):
    if logits.shape[1] == VOCAB:
        return logits
    return torch.full((len(logits), VOCAB), -torch.inf).index_copy(1, KEPT, logits)


def dflash_reference(model, target):
    def logits(states, tokens, drafts):
        block = torch.tensor([[tokens[-1]] + [model.mask_token_id] * (model.block_size - 1)])
        hidden = model(
            position_ids=torch.arange(len(tokens) - 1 + model.block_size)[None],
            noise_embedding=target.get_input_embeddings()(block)
            * model.config.dflash_config.get("input_embedding_scale", 1),
            target_hidden=dflash.model.extract_context_feature(states, model.target_layer_ids),
        )[:, 1:]
        if not isinstance(model, dflash.model.DFlash2DraftModel):
            return model.compute_logits(hidden, target.lm_head)[0]
        with patch.object(dflash.model, "_sample_probs", lambda probabilities: probabilities.argmax(-1)):
            _, candidates, chances = model.propose(hidden, block[:, 0], target.lm_head, 1.0)
        return torch.zeros(hidden.shape[1], VOCAB).scatter(1, candidates[0], chances[0]).log()

    return logits


def _dflash(kind="DFlashDraftModel", layer=None, **own):
    config = transformers.Qwen3Config(
        **LAYER | (layer or {}), num_target_layers=6, block_size=5, dflash_config={"mask_token_id": 7} | own
    )
    config.architectures = [kind]
    return randomized(getattr(dflash.model, kind)(config))


def make_dflash(folder, target, **options):
    (model := _dflash(**options)).save_pretrained(folder)
    tensors = load_file(Path(folder, "model.safetensors"))
    _save(folder, model.config.to_dict(), {k.replace("codebook.weight", "codebook"): v for k, v in tensors.items()})
    return dflash_reference(model, oracle(target))


def make_laguna(folder, target):
    """No code for it can be installed, so this adds what its description says to DFlash's."""
    model = _dflash(layer=SLIDING | {"layer_types": ["sliding_attention"] * 2}, target_layer_ids=[0, 3])
    model.aux_hidden_norms = torch.nn.ModuleList(torch.nn.RMSNorm(64, 1e-6) for _ in range(2))
    model.fc.register_forward_pre_hook(
        lambda _, x: torch.cat(
            [norm(tap) for norm, tap in zip(model.aux_hidden_norms, x[0].chunk(2, -1), strict=True)], -1
        )
    )
    for layer in model.layers:
        layer.self_attn.g_proj, gates = torch.nn.Linear(64, 4, False), []

        def before(attention, _, given, layer=layer, gates=gates):
            gates.append(torch.nn.functional.softplus(attention.g_proj(given["hidden_states"])))
            return (), given | {"target_hidden": layer.input_layernorm(given["target_hidden"])}

        layer.self_attn.register_forward_pre_hook(before, with_kwargs=True)
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, x, g=gates: x[0] * g.pop().repeat_interleave(12, -1))
    tensors = randomized(model).state_dict()
    for prefix in ("layers.0.self_attn.", "layers.1.self_attn."):
        tensors[f"{prefix}qkv_proj.weight"] = torch.cat([tensors.pop(f"{prefix}{x}_proj.weight") for x in "qkv"])
    _save(
        folder, model.config.to_dict() | {"architectures": ["DFlashLagunaForCausalLM"], "model_type": "laguna"}, tensors
    )
    return dflash_reference(model, oracle(target))


def _speculator(kind, target, layer, **options):
    layer._attn_implementation = "eager"
    config = getattr(speculators, f"{kind}SpeculatorConfig")(transformer_layer_config=layer, **options)
    model = randomized(getattr(speculators, f"{kind}DraftModel")(config))
    model.embed_tokens.weight.data = target.get_input_embeddings().weight.data
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("embed_tokens")}
    if options["draft_vocab_size"] < VOCAB:
        tensors["d2t"] = KEPT - torch.arange(len(KEPT))
    return model, json.loads(config.to_json_string()), tensors


def make_dspark(folder, target, deepspec=False):
    reduced, taps = VOCAB if deepspec else len(KEPT), [1, 6, 3]
    options = {"draft_vocab_size": reduced, "block_size": 4, "mask_token_id": 7, "markov_rank": 6}
    model, config, tensors = _speculator(
        "DSpark", oracle(target), transformers.Qwen3Config(**LAYER), aux_hidden_state_layer_ids=taps, **options
    )
    if deepspec:
        config = config["transformer_layer_config"] | options | {"target_layer_ids": [tap - 1 for tap in taps]}
        config |= {"architectures": ["Qwen3DSparkModel"], "enable_confidence_head": True}
    _save(folder, config, tensors)

    def logits(states, tokens, drafts):
        ids, anchor = torch.tensor([tokens + [0] * 5]), len(tokens) - 1
        joined = torch.nn.functional.pad(torch.cat([states[tap] for tap in taps], -1), (0, 0, 0, 6))
        only = (torch.arange(ids.shape[1]) == anchor)[None]
        hidden, scores, *_ = model._backbone_forward(joined, ids, only, joined[..., :64], ids * 0, max_anchors=1)
        previous = torch.tensor([([tokens[-1], *drafts] + [0] * 4)[:4]])
        features = torch.cat([hidden, model.markov_head.prev_embeddings(previous)], -1)
        logits.confidences = model.confidence_head(features).sigmoid()[0]
        return _widened((scores + model.markov_head.block_bias(prev_token_ids=previous, hidden_states=hidden))[0])

    return logits


def make_eagle(folder, target, specforge=False, taps=None, qwen=False, **flags):
    layer = (transformers.Qwen3Config if qwen else transformers.LlamaConfig)(**LAYER | {"num_hidden_layers": 1})
    model, config, tensors = _speculator(
        "Eagle3", oracle(target), layer, draft_vocab_size=len(KEPT), eagle_aux_hidden_state_layer_ids=taps, **flags
    )
    if specforge:
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        config = config["transformer_layer_config"] | {"architectures": ["LlamaForCausalLMEagle3"]}
        config["draft_vocab_size"] = len(KEPT)
        config |= {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]}} if taps else {}
    _save(folder, config, tensors)
    heard = []
    model.lm_head.register_forward_hook(lambda _, __, out: heard.append(out[0]))

    def logits(states, tokens, drafts):
        ids = torch.tensor([tokens[1:] + drafts])
        joined = torch.cat([states[tap] for tap in taps or (2, 3, 3)], -1)
        heard.clear()
        model(torch.nn.functional.pad(joined, (0, 0, 0, len(drafts))), ids, ids * 0, ttt_steps=len(drafts))
        return _widened(torch.stack([step[len(tokens) - 2] for step in heard]))

    return logits


def make_mtp(folder, family):
    """A target with an MTP layer: a model of one more layer, whose last is renamed. transformers has the reference."""
    qwen = family != "deepseek_v3"
    types = {"layer_types": ["linear_attention", "full_attention", "full_attention"]} if qwen else {}
    longer = oracle(save_model(folder, family, dtype=torch.float32, **types)).model
    layer = randomized(MtpLayer(longer.config, type(longer.layers[2]), type(longer.norm), 2))
    layer.mtp_block = longer.layers[2]
    names = {"enorm": "enorm", "hnorm": "hnorm", "eh_proj": "eh_proj", "post_norm": "shared_head.norm"}
    tensors, prefix = load_file(Path(folder, "model.safetensors")), "mtp." if qwen else "model.layers.2."
    if qwen:
        names = dict(zip(names, ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"), strict=True))
        tensors = {
            ("mtp.layers.0." + k.split("layers.2.")[1] if "layers.2." in k else k): v for k, v in tensors.items()
        }
    tensors |= {f"{prefix}{name}.weight": getattr(layer, own).weight.data for own, name in names.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, Path(folder, "model.safetensors"))
    counts = (
        {"mtp_num_hidden_layers": 1, "layer_types": types["layer_types"][:2]}
        if qwen
        else {"num_nextn_predict_layers": 1}
    )
    edit_config(folder, num_hidden_layers=2, **counts)
    target = oracle(folder)

    def logits(states, tokens, drafts):
        known = states[-1]
        for count in range(len(drafts)):
            embedded, positions = (
                longer.embed_tokens(torch.tensor([tokens[1:] + drafts[:count]])),
                torch.arange(known.shape[1])[None],
            )
            rotations = longer.rotary_emb(embedded, positions.expand(3, 1, -1) if qwen else positions)
            known = torch.cat([known, layer(embedded, known, rotations, None, positions, None)[:, -1:]], dim=1)
        return target.lm_head(known[0, -len(drafts) :])

    return logits
