"""OpenAI's chat and completions wire format, with vLLM's extensions.

`schemas.py` and `chat_schemas.py` declare the bodies, `parsing.py` turns one into a `GenerationRequest`,
`response_builder.py` renders the output, and `routes.py` connects them.
"""
