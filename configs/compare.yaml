# Before a large run: scorepipe compare configs/compare.yaml input=scans
input: scans
output: out/trial
limit: 12                # files, from all over the archive
try:                     # every combination is run
  strength: [0.5, 1, 2]
  model: [builtin:photo, builtin:photo@1]
