_target_: stored_variant.Scaled
