"""How fast a sweep trained, and what it had to do other than planned."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import harmonic_mean

from repro.store.run_folder import Record
from repro.sweep.cells import Cell
from repro.sweep.costs import counts
from repro.sweep.gpus import peak_flops

log = logging.getLogger(__name__)


def speeds(cells: Sequence[Cell]) -> list[Record]:
    """For each model size and device: one worker's tokens a second, and its share of the peak."""
    groups = defaultdict(list)
    for cell in cells:
        config, origin = cell.config, (cell.folder.result() or {}).get("provenance", {})
        if origin.get("tokens_per_second"):
            model = counts(config, cell.corpus.vocab_size)
            key = model.size, model.flops_per_token, origin["device"], config.train.precision
            groups[key].append(origin["tokens_per_second"])
    found = []
    for (size, per_token, device, precision), rates in sorted(groups.items()):
        rate, peak = harmonic_mean(rates), peak_flops(device, precision)
        mfu = peak and rate * per_token / peak
        found.append({"size": size, "device": device, "tokens_per_second": rate, "mfu": mfu})
    return found


def fallbacks(cells: Sequence[Cell]) -> Counter[str]:
    """How many runs each split or change of kernel affected."""
    origins = ((cell.folder.result() or {}).get("provenance", {}) for cell in cells)
    return Counter(note for origin in origins for note in origin.get("fallbacks", ()))


def log_speeds(cells: Sequence[Cell]) -> None:
    for speed in speeds(cells):
        mfu = f", {speed['mfu']:.1%} MFU" if speed["mfu"] else ""
        log.info(
            "%s parameters trained at %s tokens/s on each worker (%s%s).",
            f"{speed['size']:,}", f"{speed['tokens_per_second']:,.0f}", speed["device"], mfu,
        )  # fmt: skip
