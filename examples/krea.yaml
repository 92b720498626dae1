# A LoRA for Krea 2. Train on Raw; the result suits Turbo too. On a 24 GB GPU some blocks are offloaded.
#   diffloom train krea/Krea-2-Raw photos -o runs/krea --config examples/krea.yaml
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
