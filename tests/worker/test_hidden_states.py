"""The store of hidden states that learned drafters read."""

import pickle

import torch

from raydec.worker.hidden_states import HiddenStateStore, ProjectedStates, read_hidden_states, slot_mapping_of
from raydec.worker.shared_table import SharedTable

CPU = torch.device("cpu")


def test_a_reader_sees_the_last_state_written_to_each_slot():
    table = SharedTable(64, 1, torch.float32, CPU)
    store = HiddenStateStore({"default": ProjectedStates(lambda tapped: tapped.sum(1), table)}, CPU)
    readers_rows = pickle.loads(pickle.dumps(table.opener()))()
    pages = [3, 1]
    store.add(slot_mapping_of(pages, range(15, 18)), torch.full((3, 2, 1), 1.0))
    store.add(slot_mapping_of(pages, range(17, 19)), torch.full((2, 2, 1), 5.0))  # position 17 was a rejected draft
    store.publish()
    assert read_hidden_states(readers_rows, slot_mapping_of(pages, range(15, 19)), CPU).flatten().tolist() == [
        2,
        2,
        10,
        10,
    ]


def test_consecutive_slots_are_written_and_read_as_a_copy():
    table = SharedTable(64, 1, torch.bfloat16, CPU)
    store = HiddenStateStore({"default": ProjectedStates(lambda tapped: tapped.sum(1), table)}, CPU)
    store.add([4, 5, 6], torch.arange(1.0, 4.0).view(3, 1, 1))
    store.publish()
    rows = table.rows.float()
    read_hidden_states(rows, [4, 5], CPU).zero_()  # a network updates its states in place
    assert read_hidden_states(rows, [3, 4, 5, 6, 7], CPU).flatten().tolist() == [0, 1, 2, 3, 0]
