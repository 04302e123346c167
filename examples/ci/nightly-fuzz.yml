# Copy to .github/workflows/, and set the values under `env`.
name: attncheck nightly fuzz

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  ATTNCHECK_SOURCE: ./third_party/attncheck  # anything that pip installs: a folder, a wheel or a Git URL
  KERNEL: kernels/attention.py:attention
  ATTNCHECK_DEVICE: ${{ vars.ATTNCHECK_RUNNER && 'cuda' || '' }}  # a GPU runner must not fall back to its CPU
  BUDGET: 30m  # for each shard

jobs:
  fuzz:
    # For a GPU kernel, set the repository variable ATTNCHECK_RUNNER to the label of a runner that has one.
    runs-on: ${{ vars.ATTNCHECK_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "$ATTNCHECK_SOURCE"  # and whatever the kernel needs

      - name: Fuzz
        continue-on-error: true  # the merge job gives the verdict, also on a shard that is missing
        env:
          SEED: ${{ github.run_id }}  # new each night, and the same for all shards
          SHARD: ${{ matrix.shard }}
          SHARDS: ${{ strategy.job-total }}
        run: >
          attncheck fuzz "$KERNEL" --seed "$SEED" --shard "$SHARD/$SHARDS" --time "$BUDGET"
          --report "shards/$SHARD"

      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: shards
          overwrite: true

  merge:
    needs: fuzz
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04  # it needs neither a GPU nor the kernel
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "$ATTNCHECK_SOURCE"
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-*
          merge-multiple: true
          path: shards

      - name: Merge
        run: attncheck merge shards/* --report report

      - name: Show the summary
        if: always() && hashFiles('report/summary.md') != ''
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: attncheck-report
          path: report
          overwrite: true
