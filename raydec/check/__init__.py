"""`raydec check`: finds out whether a real checkpoint, and a drafter for it, work here."""
