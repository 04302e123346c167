# Copy to .github/workflows/, and set the values under `env`.
name: attncheck gate

on:
  pull_request:

permissions:
  contents: read

env:
  ATTNCHECK_SOURCE: ./third_party/attncheck  # anything that pip installs: a folder, a wheel or a Git URL
  KERNEL: kernels/attention.py:attention
  ATTNCHECK_DEVICE: ${{ vars.ATTNCHECK_RUNNER && 'cuda' || '' }}  # a GPU runner must not fall back to its CPU
  REGRESSIONS: tests/attention-cases  # your own case files

jobs:
  gate:
    # For a GPU kernel, set the repository variable ATTNCHECK_RUNNER to the label of a runner that has one.
    runs-on: ${{ vars.ATTNCHECK_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          submodules: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: pip install "$ATTNCHECK_SOURCE"  # and whatever the kernel needs

      - name: Gate
        run: attncheck gate "$KERNEL" --regressions "$REGRESSIONS" --report report

      - name: Show the summary
        if: always() && hashFiles('report/summary.md') != ''
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v6
        if: always()
        with:
          name: attncheck-report
          path: report
