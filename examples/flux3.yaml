# A LoRA for FLUX.3 Klein. Train on the base model.
# To learn an edit, add data.references=FOLDER, and make each caption the instruction.
#   diffloom train black-forest-labs/flux-3-image-klein-base photos -o runs/flux3 --config examples/flux3.yaml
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
