"""Distils a drafter from a target model: offline, given only prompts, or in `live/`, from a server's traffic.

For `raydec train-drafter`, `setup.py` checks the job, and `run.py` carries it out. The target answers the prompts while
its hidden states are captured, a student is trained on them, and the result is evaluated and written as a checkpoint.
"""
