# A LoRA for Anima.
#   diffloom train circlestone-labs/Anima-Base-v1.0-Diffusers drawings -o runs/anima --config examples/anima.yaml
steps: 2000
lr: 1e-4
resolution: 1024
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
    - an old fisherman, portrait, watercolour
    - a lighthouse in a storm, scenery
