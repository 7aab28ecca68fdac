# Run it on a schedule: scorepipe retrain configs/retrain.yaml input=photos
input: images            # it may grow; while it and these settings stay the same, nothing is trained
name: nightly            # models:/nightly@champion moves only to a challenger that is better
recheck: false           # files with the same size and time are not read again
holdout: 0.1             # this share of the images is never trained on; or a folder of such images
steps: 3000              # each challenger has this many more than the champion that it starts from
batch_size: 64
size: 32                 # these two shape the first version, and challengers keep them
network:
  preset: tiny
checkpoint_every: 5m
