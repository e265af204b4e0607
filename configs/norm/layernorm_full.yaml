_target_: repro.model.variants.ProjectionNorm
center: true
gain: true
