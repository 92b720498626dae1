# A LoRA for Wan, from videos and stills. For an A14B model, add quantize=int8.
#   diffloom train Wan-AI/Wan2.1-T2V-1.3B-Diffusers videos -o runs/wan --config examples/wan.yaml
steps: 2000
lr: 1e-4
lora:
  rank: 32
schedule:
  warmup: 50
data:
  frames: [1, 25, 33]
checkpoint:
  every: 250
sample:
  every: 500
  prompts:
    - a fox runs through deep snow
