# A LoRA for LTX-2, from stills and from videos with or without sound. To leave the sound alone, add data.audio=false.
#   diffloom train Lightricks/LTX-2 videos -o runs/ltx2 --config examples/ltx2.yaml
# On a 24 GB GPU some blocks are offloaded.
steps: 2000
lr: 1e-4
quantize: int8
lora:
  rank: 32
schedule:
  warmup: 50
data:
  frames: [1, 25, 49]
checkpoint:
  every: 250
sample:
  every: 500
  prompts:
    - a fox runs through deep snow, which crunches under its paws
