"""The drafters that can be trained, in plain torch. A student drafts from many anchors of one sequence at once.

An anchor is the position of a sequence's newest token, at a step in which a server would draft.
"""

from torch import Tensor

from raydec.models.learned.dflash import DFlashSpec
from raydec.models.learned.eagle3 import Eagle3Spec
from raydec.models.learned.spec import LearnedDrafterSpec
from raydec.models.spec import ModelSpec
from raydec.training.students.base import Student
from raydec.training.students.dflash import DFlashStudent
from raydec.training.students.eagle3 import Eagle3Student


def build_student(spec: ModelSpec, learned: LearnedDrafterSpec, embedding: Tensor, lm_head: Tensor) -> Student:
    """Returns a student with random weights, on the device of the target's `embedding` and `lm_head`."""
    if isinstance(learned, Eagle3Spec):
        return Eagle3Student(spec, learned, embedding, lm_head).to(embedding.device)
    assert isinstance(learned, DFlashSpec)
    return DFlashStudent(spec, learned, embedding, lm_head).to(embedding.device)
