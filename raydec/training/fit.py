"""Teaches a student the target's own distribution over its next few tokens."""

import random
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from raydec.training.network import Student
from raydec.training.optimizer import RotatedAdam
from raydec.training.workspace import Example

_ANCHORS, _EXAMPLES = 96, 3  # of an example, and of a worker's step
_MOST_TOKENS, _TOKENS_A_STEP = 32768, 1024  # in a reduced vocabulary, and what its size is a multiple of
_STRANGERS = 512  # tokens drawn from outside it at each step, so that the whole head stays usable
_WARM_UP, _HARD_SHARE = 0.03, 0.5


def common_tokens(counts: Tensor) -> Tensor:
    """Those that the answers use, and then the lowest ids, which a tokenizer gives to frequent ones."""
    size = min(-(-int(counts.count_nonzero()) // _TOKENS_A_STEP) * _TOKENS_A_STEP + _TOKENS_A_STEP, _MOST_TOKENS)
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def drafted_positions(example: Example, anchors: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """[anchors, block - 1], kept inside the example, and whether each was inside anyway."""
    positions = anchors[:, None] + torch.arange(1, block, device=anchors.device)
    return positions.clamp(max=len(example.tokens) - 1), positions < len(example.tokens)


def shuffled_for_ever(indices: list[int], seed: int) -> Iterator[int]:
    chance = random.Random(seed)
    while True:
        yield from chance.sample(indices, len(indices))


def mean_over_workers(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()
    return tensor


class Trainer:
    def __init__(self, student: Student, vocabulary: Tensor, teacher_scale: float, rate: float) -> None:
        """`teacher_scale` is the target's, on its logits."""
        self.student, self._vocabulary, self._teacher_scale, self._rate = student, vocabulary, teacher_scale, rate
        self.optimizer = RotatedAdam(student.parameters(), rate)
        block, self._device = student.learned.block, vocabulary.device
        self._in_bf16 = self._device.type == "cuda" or bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        self._weights = torch.exp(-torch.arange(block - 1, device=self._device) / max(0.45 * block, 2))

    def _loss(self, example: Example, tokens: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
        """And whether each first draft was right."""
        anchors = example.anchors[torch.randperm(len(example.anchors), device=self._device)[:_ANCHORS]]
        positions, inside = drafted_positions(example, anchors, self.student.learned.block)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._in_bf16):
            hidden = self.student(example.tokens, example.states[:, :-1], anchors)
            logits = (hidden * self.student.learned.logit_scale @ head.T).float()
            distinct, places = positions.unique(return_inverse=True)
            teacher = (example.states[distinct - 1, -1].float() * self._teacher_scale @ head.T).float().softmax(-1)
        # A greedy draft is judged by the target's choice, and a sampled one by its distribution.
        wanted = torch.lerp(teacher, (tokens == example.tokens[distinct, None]).float(), _HARD_SHARE)
        losses = -(wanted[places] * logits.log_softmax(-1)).sum(-1)
        right = tokens[logits[:, 0].argmax(-1)] == example.tokens[positions[:, 0]]
        return (losses * self._weights * inside).sum() / (_EXAMPLES * _ANCHORS), right

    def step(self, examples: Iterator[Example], progress: float) -> float:
        """Returns the share of first drafts that were right. `progress` is the share of the time that has gone."""
        strangers = torch.randint(len(self.student.head), (_STRANGERS,), device=self._device)
        tokens = torch.cat([self._vocabulary, strangers]).unique()
        head, rights = self.student.head[tokens].float(), []
        for _ in range(_EXAMPLES):
            loss, right = self._loss(next(examples), tokens, head)
            loss.backward()
            rights.append(right)
        for parameter in self.student.parameters():
            assert parameter.grad is not None
            mean_over_workers(parameter.grad)
        torch.nn.utils.clip_grad_norm_(self.student.parameters(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = self._rate * min(0.05 + progress / _WARM_UP, 1.0, 1.5 * (1 - progress))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(torch.cat(rights).float().mean())
