"""Reports how fast a sweep's runs trained."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from statistics import harmonic_mean

from repro.store.records import Record
from repro.store.run_folder import RunFolder
from repro.sweep.machine import peak_flops
from repro.training.precision import PRECISIONS

log = logging.getLogger(__name__)


def speeds(folders: Iterable[RunFolder]) -> list[Record]:
    """Returns one worker's tokens a second and its MFU, for each model size and device."""
    groups = defaultdict(list)
    for folder in folders:
        origin, header = folder.result().provenance, folder.header()
        if header and origin.get("tokens_per_second"):
            precision = header.settings["train.precision"]
            key = header.facts.size, origin["flops_per_token"], origin["device"], precision
            groups[key].append(origin["tokens_per_second"])
    found = []
    for (size, flops_per_token, device, precision), rates in sorted(groups.items()):
        rate, peak = harmonic_mean(rates), peak_flops(device, PRECISIONS[precision].is_mixed)
        mfu = peak and rate * flops_per_token / peak
        about = {"size": size, "device": device, "precision": precision}
        found.append(about | {"tokens_per_second": rate, "mfu": mfu})
    return found


def log_speeds(folders: Iterable[RunFolder]) -> None:
    for speed in speeds(folders):
        mfu = f", {speed['mfu']:.1%} MFU" if speed["mfu"] else ""
        log.info(
            "The model of %s parameters trained at %s tokens/s on each worker (%s, %s%s).",
            f"{speed['size']:,}", f"{speed['tokens_per_second']:,.0f}", speed["device"],
            speed["precision"], mfu,
        )  # fmt: skip
