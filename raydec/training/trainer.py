"""One step of distillation, in which the student learns the target's distribution over each of its next few tokens."""

import math
import random
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from raydec.training.optimizer import OneSidedSoap
from raydec.training.student import Student
from raydec.training.workspace import Example

_EXAMPLES_PER_STEP = 3  # on each worker
_ANCHORS_PER_EXAMPLE = 96

# The softmax runs over a reduced vocabulary, which the finished drafter uses too.
_MAX_VOCAB_SIZE = 32768
_VOCAB_SIZE_MULTIPLE = 1024
_RANDOM_TOKENS_PER_STEP = 512  # added to it, so that the drafter also works with the whole LM head

# A greedy draft must match the target's token, and a sampled one its distribution. The labels mix the two.
_HARD_LABEL_WEIGHT = 0.5
# A draft position's weight in the loss falls by a factor of e over this share of a block, or this many positions.
_POSITION_DECAY_BLOCKS = 0.45
_MIN_POSITION_DECAY = 2
_MAX_GRAD_NORM = 1.0

# The learning rate warms up, holds, and then decays linearly to 0 at the end of the training time.
_INITIAL_RATE_FACTOR = 0.05
_WARM_UP_SHARE = 0.03  # of the training time
_DECAY_SLOPE = 1.5  # so the decay takes the last two thirds


def reduced_vocabulary(token_counts: Tensor) -> Tensor:
    """Returns sorted token ids: those that the answers use, padded with the lowest ids, which tend to be common."""
    num_used = int(token_counts.count_nonzero())
    size = (math.ceil(num_used / _VOCAB_SIZE_MULTIPLE) + 1) * _VOCAB_SIZE_MULTIPLE
    by_count = token_counts.argsort(descending=True, stable=True)
    return by_count[: min(size, _MAX_VOCAB_SIZE)].sort().values


def drafted_positions(example: Example, anchors: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """The positions that each anchor's block predicts, and whether each is in the example: [anchors, block_size - 1].

    Positions past the end are clamped to the last one, so that they can be used as indices.
    """
    positions = anchors[:, None] + torch.arange(1, block_size, device=anchors.device)
    return positions.clamp(max=len(example.tokens) - 1), positions < len(example.tokens)


def shuffled_epochs(indices: list[int], seed: int) -> Iterator[int]:
    """Yields `indices` endlessly, in a new order each time round."""
    rng = random.Random(seed)
    while True:
        yield from rng.sample(indices, len(indices))


def mean_over_workers(tensor: Tensor) -> Tensor:
    """Replaces `tensor`, in place, with its mean over the data-parallel workers, and returns it."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()
    return tensor


class Trainer:
    """Updates a student, with gradients averaged over the workers. `vocabulary` has the reduced vocabulary's ids."""

    def __init__(self, student: Student, vocabulary: Tensor, target_logit_scale: float, learning_rate: float) -> None:
        self.optimizer = OneSidedSoap(student.parameters(), learning_rate)
        self._student = student
        self._vocabulary = vocabulary
        self._target_logit_scale = target_logit_scale
        self._learning_rate = learning_rate
        self._device = vocabulary.device
        self._use_bf16 = self._device.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        block_size = student.learned.block_size
        decay = max(_POSITION_DECAY_BLOCKS * block_size, _MIN_POSITION_DECAY)
        self._position_weights = torch.exp(-torch.arange(block_size - 1, device=self._device) / decay)

    def step(self, examples: Iterator[Example], progress: float) -> float:
        """Takes one optimizer step, and returns the accuracy of the first draft tokens.

        `progress` is the share of the training time that has passed, from 0 to 1.
        """
        student = self._student
        random_tokens = torch.randint(len(student.lm_head), (_RANDOM_TOKENS_PER_STEP,), device=self._device)
        token_ids = torch.cat([self._vocabulary, random_tokens]).unique()
        lm_head = student.lm_head[token_ids].float()
        first_correct = []
        for _ in range(_EXAMPLES_PER_STEP):
            loss, correct = self._loss(next(examples), token_ids, lm_head)
            loss.backward()
            first_correct.append(correct)

        for parameter in student.parameters():
            assert parameter.grad is not None
            mean_over_workers(parameter.grad)
        torch.nn.utils.clip_grad_norm_(student.parameters(), _MAX_GRAD_NORM)
        rate_factor = min(_INITIAL_RATE_FACTOR + progress / _WARM_UP_SHARE, 1.0, _DECAY_SLOPE * (1 - progress))
        for group in self.optimizer.param_groups:
            group["lr"] = self._learning_rate * rate_factor
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(torch.cat(first_correct).float().mean())

    def _loss(self, example: Example, token_ids: Tensor, lm_head: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the cross-entropy at a sample of anchors, and whether each one's first draft token was correct.

        `lm_head` has the rows of the target's LM head for `token_ids`.
        """
        student = self._student
        anchors = example.anchors[torch.randperm(len(example.anchors), device=self._device)[:_ANCHORS_PER_EXAMPLE]]
        positions, in_example = drafted_positions(example, anchors, student.learned.block_size)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._use_bf16):
            hidden = student(example.tokens, example.tap_states, anchors)
            logits = student.logits(hidden, lm_head).float()
            # Blocks overlap, so the target's distribution is computed once for each distinct position.
            distinct, to_distinct = positions.unique(return_inverse=True)
            target_hidden = example.final_states[distinct - 1].float() * self._target_logit_scale
            soft_labels = (target_hidden @ lm_head.T).float().softmax(-1)
        hard_labels = (token_ids == example.tokens[distinct, None]).float()
        labels = torch.lerp(soft_labels, hard_labels, _HARD_LABEL_WEIGHT)
        losses = -(labels[to_distinct] * logits.log_softmax(-1)).sum(-1)
        loss = (losses * self._position_weights * in_example).sum() / (_EXAMPLES_PER_STEP * _ANCHORS_PER_EXAMPLE)
        first_correct = token_ids[logits[:, 0].argmax(-1)] == example.tokens[positions[:, 0]]
        return loss, first_correct
