name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    # Weekly, because new releases of scanpy, anndata and pandas arrive without a commit.
    - cron: "0 5 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, test, docs, wheel, lowest, newest]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.stage == 'newest' && '3.13' || '3.11' }}
      - run: .ci/run ${{ matrix.stage }}
