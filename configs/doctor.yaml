# A cluster's first job: ray job submit --working-dir . -- python jobs/doctor.py configs/doctor.yaml
storage:   # each must be shared by all nodes, and writable
  - s3://my-bucket/checkpoints
  - s3://my-bucket/restored
