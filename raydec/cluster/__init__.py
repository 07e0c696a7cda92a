"""Everything that runs on Ray: router, replicas, rank and drafter actors."""
