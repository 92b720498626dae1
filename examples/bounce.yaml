# Teach the bundled video model to bounce its subjects, from the six videos beside this file.
#   diffloom train starter-video examples/bounce -o runs/bounce --config examples/bounce.yaml
steps: 300
batch_size: 6
lr: 2e-3
lora:
  rank: 8
schedule:
  name: linear
  warmup: 10
# Motion is settled while the noise is still high.
timesteps:
  shift: 5
data:
  caption_dropout: 0.1
