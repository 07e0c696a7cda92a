"""A router's policies: queueing, the choice of replica and drafter, quarantine and autoscaling."""
