"""Drafters propose the next tokens of a request, for the target model to verify.

Each implements the `Drafter` protocol of `raydec.core.speculation.proposal` and owns its caches. A drafter takes
`DraftRequest.depth` as given, and drafts fewer tokens only for a limit of its own or as the draft budget says.
`raydec.engine.startup.drafter_kinds` lists the kinds, and builds them.
"""
