"""`raydec serve --learn`: trains a drafter on a server's own traffic.

Replicas and the trainer meet only in a folder (`folder.py`), so neither ever waits for the other. A replica's
`recorder.py` writes finished requests there. `learner.py` trains on them through `buffer.py`, has `judge.py` compare
each candidate with the drafter in use, and publishes the better one, which the replicas then load.
"""
