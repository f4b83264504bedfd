name: Nightly builds

on:
  schedule:
    - cron: "23 14 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cases:
    name: ${{ matrix.framework }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - framework: torch
            index: https://download.pytorch.org/whl/nightly/cpu
            nightlies: torch torchao
            releases: safetensors torchdata transformers
          - framework: paddle
            index: https://www.paddlepaddle.org.cn/packages/nightly/cpu/
            nightlies: paddlepaddle
            releases: setuptools
    env:
      FRAMEWORK: ${{ matrix.framework }}
      INDEX: ${{ matrix.index }}
      NIGHTLIES: ${{ matrix.nightlies }}
      RELEASES: ${{ matrix.releases }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install the nightly build, and then sameloss beside it
        # The build comes first and from its own index alone, so that no release takes its place.
        run: |
          xargs python -m pip install --pre --index-url "$INDEX" <<<"$NIGHTLIES"
          xargs python -m pip install . <<<"$RELEASES"
      - name: Fetch the results of the last green night
        # The action stores the folder again only if the job ends green.
        uses: actions/cache@v5
        with:
          path: last-good
          key: nightly-${{ matrix.framework }}-${{ github.run_id }}
          restore-keys: nightly-${{ matrix.framework }}-
      - name: All cases
        run: sameloss run --framework "$FRAMEWORK" --out results
      - name: Compare with the last green night
        # A build that drops an API makes its cases skip, and only this step shows that.
        if: ${{ !cancelled() && hashFiles('last-good/results.json') != '' }}
        run: sameloss diff last-good results
      - name: Keep the results for the next night
        run: install -D results/results.json last-good/results.json
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: results-${{ matrix.framework }}
          path: results/
          include-hidden-files: true # such as the .metadata of a red case's DCP checkpoint
          if-no-files-found: ignore
