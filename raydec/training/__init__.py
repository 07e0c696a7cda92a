"""`raydec train-drafter`: distils a DFlash block drafter from a target model, given only prompts.

`setup.py` checks the job, and `run.py` carries it out. The target answers the prompts while its hidden states are
captured, a student network is trained on them, and the result is evaluated and written as a checkpoint.
"""
