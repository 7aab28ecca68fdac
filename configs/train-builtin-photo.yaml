# How builtin:photo was trained, in four stages:
#   python scripts/photo_tiles.py PHOTOS photo-tiles
#   scorepipe train configs/train-builtin-photo.yaml
#   python scripts/ship_prior.py models:/photo/1 stage-1
#   scorepipe train configs/train-builtin-photo.yaml init=stage-1 steps=5200 batch_size=24 learning_rate=0.0015 seed=1 \
#     noise.real=0.45 noise.holes=0.08 noise.blur=0.12
#   python scripts/ship_prior.py models:/photo/2 stage-2
#   scorepipe train configs/train-builtin-photo.yaml init=stage-2 size=94 steps=4000 batch_size=24 learning_rate=0.0015 seed=2 \
#     noise.real=0.45 noise.holes=0.08 noise.blur=0.12
#   python scripts/ship_prior.py models:/photo/3 stage-3
#   scorepipe train configs/train-builtin-photo.yaml init=stage-3 size=94 steps=1900 batch_size=24 learning_rate=0.0008 seed=3 \
#     noise.real=0.45 noise.holes=0.08 noise.blur=0.12
#   python scripts/ship_prior.py models:/photo/4 pipeline/networks/photo
input: photo-tiles
name: photo
patches: true
size: 62                 # the network takes 6, 14, 22, … without padding
steps: 7600
batch_size: 16
learning_rate: 0.003
network:
  preset: photo
augment:
  flips: all
  scale: [0.6, 2.5]
  grey: 0.1
  colour: true
noise:
  real: 0.5
  holes: 0.1
  blur: 0.15
sde:
  kind: edm
  log_mean: -1.7         # mostly the low noise levels, which are those that restoration needs
  log_std: 0.9
validation: 0
previews: false
