# A LoRA for FLUX.2 [dev]. Its 32 billion weights are stored in four bits, so that a 24 GB GPU can hold most of them.
#   diffloom train black-forest-labs/FLUX.2-dev photos -o runs/flux2 --config examples/flux2.yaml
quantize: nf4
steps: 2000
lr: 1e-4
resolution: 768
lora:
  rank: 16
schedule:
  warmup: 50
data:
  caption_dropout: 0.05
checkpoint:
  every: 250
sample:
  every: 250
  steps: 28
  prompts:
    - a portrait of an old fisherman
    - a lighthouse in a storm
