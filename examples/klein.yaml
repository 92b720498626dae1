# A LoRA for FLUX.2 klein. Train on the base model; the result suits the distilled one too.
# To learn an edit, add data.references=FOLDER, and make each caption the instruction.
#   diffloom train black-forest-labs/FLUX.2-klein-base-4B photos -o runs/klein --config examples/klein.yaml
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
  prompts:
    - a portrait of an old fisherman
    - a lighthouse in a storm
