name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Lint, types, quick tests and all cases
        # The tests make red runs on purpose, and those do not belong in the job's summary.
        run: env -u GITHUB_STEP_SUMMARY .ci/run
      - name: Summary
        if: ${{ !cancelled() && hashFiles('results/results.json') != '' }}
        run: .venv/bin/sameloss report results --out results
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: results
          path: results*/
          include-hidden-files: true # such as the .metadata of a red case's DCP checkpoint
          if-no-files-found: ignore
