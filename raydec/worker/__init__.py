"""What one rank does in a step: it runs the forward pass, and on rank 0 it also samples and verifies the drafts.

Shapes in this package use T for the tokens in a batch, R for the rows that need logits, H for the hidden size and
V for the vocabulary size. Start with `executor.py`.
"""
