# One machine. Each job may use all its GPUs, so one GPU job runs at a time.
cores: all
resources:
  gpu: 1
keep-going: true
rerun-incomplete: true
show-failed-logs: true
