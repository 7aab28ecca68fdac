# A folder of scans: scorepipe restore configs/restore-archive.yaml input=scans
input: scans
output: out/restored-scans
format: tiff             # or png, jpeg
repair: [noise]          # or all, which adds dust, blur and fading
strength: 1              # times the noise that is measured in each image
limit: 20                # a trial. Without it, the same command does the rest
# masks: masks           # mirrors the archive, white where an image is damaged
# operator: {kind: blur, sigma: 1.5}
max_failed_rows: 1%      # a few broken files need not fail the job
