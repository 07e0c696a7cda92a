"""A discrete-event simulator of a fleet.

It runs the server's own scheduler, gate, dispatcher and autoscaler on a simulated clock, and takes step times from
the roofline.
"""
