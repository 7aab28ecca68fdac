# After delivery, or on a schedule: scorepipe verify configs/verify.yaml
output: out/restored-scans
input: scans             # leave it out to check only the copies
