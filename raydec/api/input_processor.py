from raydec.inputs.processor import InputProcessor as InputProcessor  # TEMPORARY
