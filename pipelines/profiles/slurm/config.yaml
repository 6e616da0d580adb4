# A Slurm cluster. Fill in what yours needs; the Snakefile has each stage's cores, memory and minutes.
executor: slurm
jobs: 64
keep-going: true
rerun-incomplete: true
show-failed-logs: true
latency-wait: 60
# default-resources:
#   slurm_account: pathology
#   slurm_partition: cpu
# set-resources:
#   extract:
#     slurm_partition: gpu
#   train:
#     slurm_partition: gpu
