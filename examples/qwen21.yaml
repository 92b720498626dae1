# A LoRA for Qwen-Image 2.1. It learns the images' transparency too, unless you add data.alpha=false.
# To learn an edit, add data.references=FOLDER, and make each caption the instruction.
#   diffloom train Qwen/Qwen-Image-2.1 photos -o runs/qwen21 --config examples/qwen21.yaml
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
    - a portrait of an old fisherman
    - a lighthouse in a storm
