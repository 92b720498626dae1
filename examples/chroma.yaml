# A LoRA for Chroma.
#   diffloom train lodestones/Chroma1-HD photos -o runs/chroma --config examples/chroma.yaml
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
