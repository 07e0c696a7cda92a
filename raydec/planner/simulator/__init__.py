"""The scheduler, the gate and the autoscaling policy that serve, on a simulated clock."""
