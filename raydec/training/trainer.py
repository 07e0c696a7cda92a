"""One step of distillation, in which the student learns the target's distribution over each of its next few tokens."""

import math
import random
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from raydec.training.example import Example
from raydec.training.optimizer import OneSidedSoap
from raydec.training.students import Student

EXAMPLES_PER_STEP = 3  # on each worker
_MAX_LEARNING_RATE = 5e-3  # the rate is 1 / hidden size, up to this
_FINE_TUNING_RATE_FACTOR = 0.3  # for a drafter that was trained already

# The finished drafter chooses among a reduced vocabulary.
_MAX_VOCAB_SIZE = 32768
_VOCAB_SIZE_MULTIPLE = 1024
# An example's softmax runs over its own tokens, the commonest ones, and random ones from the reduced and the whole
# vocabulary.
_COMMON_TOKENS = 1536
_RANDOM_TOKENS = 256

# A draft position's weight in the loss falls by a factor of e over this share of a block, or this many positions.
_POSITION_DECAY_BLOCKS = 0.45
_MIN_POSITION_DECAY = 2
_MAX_GRAD_NORM = 1.0
_MIN_VARIANCE = 1e-12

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


def scheduled_rate_factor(progress: float) -> float:
    """The share of the full learning rate to use, when this share of a fixed training time has passed."""
    return min(_INITIAL_RATE_FACTOR + progress / _WARM_UP_SHARE, 1.0, _DECAY_SLOPE * (1 - progress))


def drafted_positions(example: Example, anchors: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """The positions that each anchor's draft predicts, and whether each is in the example: [anchors, depth].

    Positions past the end are clamped to the last one, so that they can be used as indices.
    """
    positions = anchors[:, None] + torch.arange(1, depth + 1, device=anchors.device)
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
    """Updates a student, with gradients averaged over the workers.

    `token_counts` [V] says how common each token is in the examples. The caller may update it in place.
    """

    def __init__(self, student: Student, token_counts: Tensor, target_logit_scale: float, fine_tuning: bool) -> None:
        self._learning_rate = min(1 / student.fc.out_features, _MAX_LEARNING_RATE)
        if fine_tuning:
            self._learning_rate *= _FINE_TUNING_RATE_FACTOR
        self._student = student
        self._token_counts = token_counts
        self._target_logit_scale = target_logit_scale
        self._device = token_counts.device
        self._use_bf16 = self._device.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        rotation_dtype = torch.bfloat16 if self._use_bf16 else torch.float32
        self.optimizer = OneSidedSoap(student.parameters(), self._learning_rate, rotation_dtype)
        depth = student.training_depth
        decay = max(_POSITION_DECAY_BLOCKS * (depth + 1), _MIN_POSITION_DECAY)
        self._position_weights = torch.exp(-torch.arange(depth, device=self._device) / decay)

    def step(self, examples: Iterator[Example], rate_factor: float) -> float:
        """Takes one optimizer step at this share of the learning rate. Returns the accuracy of the first draft tokens.

        A step whose gradient is not finite changes nothing.
        """
        student = self._student
        first_correct = []
        for _ in range(EXAMPLES_PER_STEP):
            loss, correct = self._loss(next(examples))
            loss.backward()
            first_correct.append(correct)

        for parameter in student.parameters():
            assert parameter.grad is not None
            mean_over_workers(parameter.grad)
        if torch.nn.utils.clip_grad_norm_(student.parameters(), _MAX_GRAD_NORM).isfinite():
            for group in self.optimizer.param_groups:
                group["lr"] = self._learning_rate * rate_factor
            self.optimizer.step()
        self.optimizer.zero_grad()
        return float(torch.cat(first_correct).float().mean())

    def _softmax_tokens(self, example: Example) -> Tensor:
        counts = self._token_counts
        common = counts.topk(min(_COMMON_TOKENS, len(counts))).indices
        used = torch.cat([counts.nonzero().flatten(), example.tokens])
        random_used = used[torch.randint(len(used), (_RANDOM_TOKENS,), device=self._device)]
        random_any = torch.randint(len(counts), (_RANDOM_TOKENS,), device=self._device)
        return torch.cat([example.tokens, common, random_used, random_any]).unique()

    def _loss(self, example: Example) -> tuple[Tensor, Tensor]:
        """Returns the loss at a sample of anchors, and whether each one's first draft token was correct."""
        student = self._student
        token_ids = self._softmax_tokens(example)
        lm_head = student.lm_head[token_ids].float()
        anchors = student.training_anchors(example)
        anchors = anchors[torch.randperm(len(anchors), device=self._device)[: student.anchors_per_example]]
        positions, in_example = drafted_positions(example, anchors, student.training_depth)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._use_bf16):
            hidden = student(example.tokens, example.tap_states, anchors)
            logits = student.logits(hidden, lm_head).float()
            # Drafts overlap, so the target's distribution is computed once for each distinct position.
            distinct, to_distinct = positions.unique(return_inverse=True)
            target_hidden = example.final_states[distinct - 1].float() * self._target_logit_scale
            soft_labels = (target_hidden @ lm_head.T).float().softmax(-1)
        likeliest = soft_labels.argmax(-1, keepdim=True)
        labels = soft_labels * (1 - student.hard_label_weight)
        labels.scatter_(1, likeliest, student.hard_label_weight + labels.gather(1, likeliest))
        losses = -(labels[to_distinct] * logits.log_softmax(-1)).sum(-1)
        if student.regression_weight:
            errors = hidden.float() * student.learned.head.logit_scale - target_hidden[to_distinct]
            variance = target_hidden.var(0, correction=0).mean().clamp(min=_MIN_VARIANCE)
            losses = losses + student.regression_weight * errors.square().mean(-1) / variance
        loss = (losses * self._position_weights * in_example).sum() / (EXAMPLES_PER_STEP * student.anchors_per_example)
        return loss, logits[:, 0].argmax(-1) == likeliest[to_distinct[:, 0], 0]
