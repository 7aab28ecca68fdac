# A growing archive, on a schedule: scorepipe restore configs/restore-nightly.yaml input=scans
input: scans
output: out/restored-nightly
names: same              # a.tif gives a.tif
recheck: false           # files with the same size and time are not read again
max_failed_rows: 1%
