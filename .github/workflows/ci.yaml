name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - name: Allow the namespaces that the chart's tests run in
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
