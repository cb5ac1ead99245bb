name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: nightly

jobs:
  regress:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: make install
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      # With no key, the run is logged offline.
      - name: Compare with the baseline
        run: .venv/bin/bench regress
        env:
          WANDB_API_KEY: ${{ secrets.WANDB_API_KEY }}
      - name: Keep the records
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: nightly-records
          path: results/regress/records
      - name: Render the pages
        run: >-
          .venv/bin/bench leaderboard --from published --from results/regress
          --output site/index.html --output site/leaderboard.md --output site/cost-of-a-copy.svg
        env:
          BENCH_REPOSITORY: ${{ github.server_url }}/${{ github.repository }}
      - uses: actions/upload-pages-artifact@v5
        with:
          path: site

  # A night that doesn't match the baseline leaves the last good page up.
  publish:
    needs: regress
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - id: deploy
        uses: actions/deploy-pages@v5
