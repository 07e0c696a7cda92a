"""Drafters that read the target's hidden states: the DFlash family, EAGLE-3 and MTP."""
