"""Model families, sharding, weight loading and the forward pass.

`config.py` reads a model's config into a `ModelSpec` (`spec.py`), through the model's file in `families/`.
`weights/loader.py` builds one rank's `Decoder` (`decoder.py`) from that spec, whose kinds of layer are in `layers/`.
`learned/` does the same for drafters that read the target model's hidden states.
"""
