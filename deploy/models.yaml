# The first model is the default. Each takes the options of `diffloom serve` that concern a model.
models:
  emoji:
    model: starter
  # sdxl:
  #   model: stabilityai/stable-diffusion-xl-base-1.0
  #   loras: /loras/sdxl
  #   scheduler: dpmpp-2m-karras
  #   steps: 25
