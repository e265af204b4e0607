"""Computes the published tables and claims again from their stored runs, with no training."""

import json

from studies import (
    advice_rates,
    comparisons,
    forecasts,
    residual_growth,
    scorecard,
    searches,
    transfer,
)
from studies.publishing import fill_blocks, read_csv
from studies.sweeps import RESULTS

if __name__ == "__main__":
    timings = json.loads((RESULTS / "benchmark" / "benchmark.json").read_bytes())["variants"]
    fill_blocks(comparisons.headline(stored=True))
    comparisons.league(timings, stored=True)
    comparisons.designs(stored=True)
    comparisons.prose(stored=True)
    residual_growth.publish(stored=True)
    fill_blocks(transfer.from_runs() | scorecard.recompute())
    (forecasts.FOLDER / "fits.png").write_bytes(forecasts.figure())
    fill_blocks(forecasts.blocks())
    fill_blocks(searches.render(read_csv(searches.TRIALS)) | advice_rates.blocks())
