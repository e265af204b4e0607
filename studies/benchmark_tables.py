"""The benchmark's measurements as tables."""

from statistics import median

from repro.curves.curve import Estimate
from repro.store.records import Record
from studies.publishing import hardware, markdown_table

# Timings that are no variant. Files of 0.2.0 have `stalest` apart from the step.
PROBING = ("probe", "stalest")


def render(results: Record) -> dict[str, str]:
    makers = {
        "sizes": _sizes, "command": _command, "designs": _designs, "variants": _variants,
        "each_step": _each_step, "scaling": _scaling,
    }  # fmt: skip
    return {
        part: f"{make(results[part])}\n\n{_origin(results['provenance'][part])}"
        for part, make in makers.items()
        if part in results
    }


def _origin(origin: Record) -> str:
    bf16 = "with" if origin["cpu_has_bf16"] else "without"
    return (
        f"Measured on {origin['cores']} cores {bf16} bf16 of {hardware(origin)}, at commit "
        f"`{origin['commit']}`."
    )


def _sizes(sizes: Record) -> str:
    rows = [
        [
            "size",
            "trainer",
            "ms per run and step",
            "ours is faster by",
            "start and compile",
            "peak memory",
            "of matmul rate",
        ]
    ]
    for size, entry in sizes.items():
        ours = entry["timings"]["ours"]["seconds_per_step"]
        for name, timing in entry["timings"].items():
            times = timing["seconds_per_step"]
            ratios = [theirs / own for theirs, own in zip(times, ours, strict=True)]
            label = (
                f"ours, {entry['precision']}, {entry['workers']} stack(s) of {entry['stack_size']}"
            )
            rows.append(
                [
                    size,
                    label if name == "ours" else name,
                    f"{1e3 * median(times):.{1 if entry['device'] == 'cpu' else 3}f}",
                    ""
                    if name == "ours"
                    else f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
                    f"{max(0, timing['start_seconds']):.0f} s",
                    _megabytes(timing["peak_bytes"]),
                    f"{entry['step_flops'] / median(times) / entry['matmul_rate']:.0%}",
                ]
            )
    rates = ", ".join(
        dict.fromkeys(f"{entry['matmul_rate'] / 1e9:,.0f}" for entry in sizes.values())
    )
    notes = [f"At {size}: {note}" for size, entry in sizes.items() for note in entry["fallbacks"]]
    notes += [
        f"At {size}, on batches of {entry['batch']}, ours trains at {entry['mfu']:.1%} MFU on the "
        f"{entry['device']}, with probes and logs but without its start."
        for size, entry in sizes.items()
        if entry.get("mfu")
    ]
    return "\n\n".join(
        [markdown_table(rows), f"The measured matmul rate is {rates} GFLOP/s.", *notes]
    )


def overheads(variants: Record, mode: str, name: str) -> list[float]:
    """In percent of a step without a norm, paired by round."""
    pairs = zip(variants[mode][name], variants[mode]["none"], strict=True)
    return [100 * (own / plain - 1) for own, plain in pairs]


def overhead(variants: Record, mode: str, name: str) -> Estimate:
    return Estimate.of(overheads(variants, mode, name))


def _variants(variants: Record) -> str:
    titles = {"eager": "league, eager", "compiled": "league, compiled", "quick": "quick, compiled"}
    modes = list(titles)
    step = {mode: median(variants[mode]["none"]) for mode in modes}
    rows = [["", *(f"{titles[mode]}, {variants[f'{mode}_precision']}" for mode in modes)]]
    rows.append(["a step of `none`", *(f"{1e3 * step[mode]:.1f} ms" for mode in modes)])
    for name in (name for name in variants["eager"] if name not in ("none", *PROBING)):
        costs = (
            f"{overhead(variants, m, name):+.1f}%" if name in variants[m] else "" for m in modes
        )
        rows.append([f"`{name}`", *costs])
    return markdown_table(rows)


def _designs(designs: Record) -> str:
    seconds, flops, every = designs["seconds"], designs["flops"], designs["probe_every"]
    default = next(iter(flops))
    rows = [["`arch`", "ms per run and step", "MFLOP", "time per FLOP, against the default"]]
    for name, count in flops.items():
        pairs = zip(seconds[name], seconds[default], strict=True)
        ratio = Estimate.of([own / other * flops[default] / count for own, other in pairs])
        cost = "" if name == default else f"{ratio:.2f}"
        rows.append([f"`{name}`", f"{1e3 * median(seconds[name]):.1f}", f"{count / 1e6:.0f}", cost])
    step = median(seconds[default])
    probing = median(seconds["probe"]) / every + median(seconds.get("stalest", [0]))
    return (
        f"{markdown_table(rows)}\n\nIn {designs['precision']}, matmuls take "
        f"{designs['matmul'] / step:.0%} of the default's step. Probes every {every} steps add "
        f"{probing / step:.1%} to it."
    )


def _each_step(cases: Record) -> str:
    rows = [["step", "ms per run and step", "added by the signals"]]
    for name, case in cases.items():
        off, on = case["seconds"]["False"], case["seconds"]["True"]
        added = Estimate.of([100 * (own / plain - 1) for own, plain in zip(on, off, strict=True)])
        rows.append([f"{name}, {case['precision']}", f"{1e3 * median(off):.1f}", f"{added:+.1f}%"])
    return markdown_table(rows)


def _command(command: Record) -> str:
    peer = "nanoGPT" if command["peer_is_nanogpt"] else "a plain loop"
    labels = {
        "cold": f"`repro train -m {command['overrides']}`, empty cache",
        "warm": "the same, warm cache",
        "peer": f"as many steps of {peer} in fp32, compiled, empty cache",
    }
    rows = [
        [label, f"{command[name]['seconds']:.0f} s", _megabytes(command[name]["peak_bytes"])]
        for name, label in labels.items()
    ]
    cold, warm, theirs = (command[name]["seconds"] for name in labels)
    return (
        f"{markdown_table([['command', 'time', 'peak memory'], *rows])}\n\nA cold sweep takes "
        f"{cold / warm:.2f} times as long as a warm one, and {cold / theirs:.2f} times as long as "
        "the peer."
    )


def _scaling(cases: Record) -> str:
    base = cases["base"]["seconds"]
    rows = [
        [
            name,
            f"{case['seconds']:.0f} s ({case['seconds'] / base:.1f}x)",
            _megabytes(case["peak_bytes"]),
        ]
        for name, case in cases.items()
    ]
    return markdown_table([["smoke sweep", "time", "peak memory"], *rows])


def _megabytes(count: int) -> str:
    return f"{count / 2**20:,.0f} MB"
