"""Small random targets that a drafter can learn in seconds, and prompts for them."""

import random

from safetensors.torch import load_file, save_file

from tests.checkpoints import save_model

TARGET_SIZES = {"num_hidden_layers": 5, "hidden_size": 64}


def save_learnable_target(folder):
    """Its embedding is scaled up to dominate its layers, which makes its next token quick to learn."""
    path = save_model(folder, "qwen3", **TARGET_SIZES) / "model.safetensors"
    tensors = {name: tensor * 12 if "embed" in name else tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path)
    return str(path.parent)


def save_counting_target(folder):
    """It mostly answers each token with the next id, which a drafter can learn and an n-gram can't copy."""
    path = save_model(folder, "qwen3", tie_word_embeddings=False, **TARGET_SIZES) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)
    tensors["model.embed_tokens.weight"] *= 12
    save_file(tensors, path)
    return str(path.parent)


def random_prompts(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices("abcdefghijklmnop", k=8)) for _ in range(count)]
