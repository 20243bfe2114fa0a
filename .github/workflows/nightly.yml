name: Nightly

on:
  schedule:
    - cron: "23 2 * * *"
  workflow_dispatch:
    inputs:
      seed:
        description: The seed. By default, today's date.

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
      seed: ${{ steps.plan.outputs.seed }}
    steps:
      - uses: actions/checkout@v5
      - id: plan
        run: |
          ci/nightly plan >> "$GITHUB_OUTPUT"
          echo "seed=$(ci/nightly seed)" >> "$GITHUB_OUTPUT"
        env:
          NIGHTLY_SEED: ${{ inputs.seed }}

  shard:
    name: ${{ matrix.job }}, Python ${{ matrix.python }}
    needs: plan
    # Both have cgroup v2. Only a real Arm processor can show a missing memory barrier.
    runs-on: ${{ startsWith(matrix.job, 'faults-1-') && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v5
      - if: startsWith(matrix.job, 'installs-')
        uses: actions/setup-python@v6
        with:
          python-version: |
            3.11
            3.12
            3.13
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - if: startsWith(matrix.job, 'platforms-') || startsWith(matrix.job, 'kubernetes-') || startsWith(matrix.job, 'cluster-')
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: ci/prepare-runner
      - run: ci/nightly job "$JOB"
        env:
          JOB: ${{ matrix.job }}
          NIGHTLY_SEED: ${{ needs.plan.outputs.seed }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v5
        with:
          name: ${{ matrix.job }}
          path: shmharness-results/nightly/jobs/${{ matrix.job }}
          overwrite: true

  merge:
    needs: shard
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
      actions: read # for the report of the night before
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v6
        with:
          pattern: "*-of-*"
          path: shmharness-results/nightly/jobs
      - run: ci/nightly merge
      - if: ${{ !cancelled() }}
        run: ci/summarise shmharness-results/nightly
      - name: Download the last report of this branch, if there is one
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
        # A run that was cancelled has no report, and an old report has expired.
        run: |
          runs=$(gh run list --workflow nightly.yml --branch "$GITHUB_REF_NAME" \
            --status completed --limit 10 --json databaseId --jq '.[].databaseId')
          for run in $runs; do
            kept=$(gh api "repos/$GITHUB_REPOSITORY/actions/runs/$run/artifacts?name=report" \
              --jq '.artifacts[] | select(.expired | not) | .id')
            if [ -n "$kept" ]; then
              gh run download "$run" --name report --dir shmharness-results/nightly-before
              break
            fi
          done
      - name: Compare with the night before
        if: ${{ !cancelled() }}
        run: |
          status=0
          ci/nightly compare > comparison.txt || status=$?
          cat comparison.txt
          { printf '\n## Since the night before\n\n'; sed 's/^/    /' comparison.txt; } >> "$GITHUB_STEP_SUMMARY"
          exit "$status"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v5
        with:
          name: report
          path: |
            shmharness-results/nightly
            !shmharness-results/nightly/jobs
          overwrite: true
