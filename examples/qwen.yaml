# A LoRA for Qwen-Image. In int8, the whole model just fits a 24 GB GPU.
#   diffloom train Qwen/Qwen-Image photos -o runs/qwen --config examples/qwen.yaml
steps: 2000
lr: 1e-4
resolution: 768
quantize: int8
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
