"""The neuronx entrypoint: our scheduler and sampler, over a model that one of AWS's two libraries has compiled."""
