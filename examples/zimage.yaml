# A LoRA for Z-Image. For Turbo, add helper_adapter=FILE sample.steps=8 sample.guidance=0.
#   diffloom train Tongyi-MAI/Z-Image photos -o runs/zimage --config examples/zimage.yaml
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
  steps: 28
  guidance: 4
  prompts:
    - a portrait of an old fisherman
    - a lighthouse in a storm
