# A LoRA for Qwen-Image. On a 24 GB card a part of the int8 model is offloaded.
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
