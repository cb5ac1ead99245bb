name: Verify entries

on:
  pull_request:
    paths: ["leaderboards/entries/**", "leaderboards/records/**"]

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      # The checker comes from the base branch. Of the pull request, only JSON is read, and no secret is at hand.
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          path: proposed
          sparse-checkout: leaderboards
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: make install
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: .venv/bin/bench verify proposed/leaderboards
      - name: Show the leaderboard with the new entries
        run: .venv/bin/bench leaderboard --from proposed/leaderboards --format markdown >> "$GITHUB_STEP_SUMMARY"
