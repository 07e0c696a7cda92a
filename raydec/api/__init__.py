"""The HTTP API. Each wire format is a folder, and everything else is shared by all formats. No Ray, and no torch."""
