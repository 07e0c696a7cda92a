"""The real scheduler, gate, dispatcher and scaler on a simulated clock, with the roofline's step times."""
