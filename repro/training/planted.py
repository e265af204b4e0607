"""Artificial faults, as a run's numbers for one step."""

from repro.config.schema import Config


def planted(config: Config, step: int) -> dict[str, float]:
    plant = config.plant
    into_spike = step - round(plant.grad_spike_at * config.train.steps)
    return {
        "grad_scale": plant.grad_spike if 0 < into_spike <= plant.grad_spike_steps else 1.0,
        "logit_push": plant.logit_push,
    }
