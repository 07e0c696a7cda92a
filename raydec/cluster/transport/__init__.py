"""How a deployment's processes exchange messages and status without Ray actor calls, which take about 1 ms each."""
