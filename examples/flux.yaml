# A style LoRA for FLUX.1-dev. On a 24 GB GPU some blocks are offloaded; quantize=int8 avoids that.
#   diffloom train black-forest-labs/FLUX.1-dev photos -o runs/flux --config examples/flux.yaml
steps: 1000
lr: 2e-4
resolution: 768
batch_size: 2
micro_batch_size: 1
gradient_checkpointing: true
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
  prompts:
    - a portrait of an old fisherman
    - a lighthouse in a storm
