name: Verify entries

# No `paths` filter: GitHub applies one to only the first files of a large pull request.
on: pull_request

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      # The checker comes from the base branch. Of the pull request, only JSON is read, and no secret is at hand.
      - uses: actions/checkout@v6
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          persist-credentials: false
      - uses: actions/checkout@v6
        with:
          path: proposed
          sparse-checkout: leaderboards
          fetch-depth: 2
          persist-credentials: false
      # HEAD is the pull request merged into its base, so this is just what merging would do.
      - name: Published records and entries stay as they are
        working-directory: proposed
        run: |
          if ! git diff --exit-code --name-status --no-renames --diff-filter=a HEAD^1 HEAD -- \
              leaderboards/records leaderboards/entries; then
            echo "::error::A pull request may only add records and entries. Restore the files listed above."
            exit 1
          fi
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: make install
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: .venv/bin/bench verify proposed/leaderboards
      - name: Show the leaderboard with the new entries
        run: .venv/bin/bench leaderboard --from proposed/leaderboards --format markdown >> "$GITHUB_STEP_SUMMARY"
