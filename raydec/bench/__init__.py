"""The benchmark behind `raydec bench`: workloads, an HTTP client, alternating rounds and reports."""
