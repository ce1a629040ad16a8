# @package _global_
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  sweeper:
    n_jobs: 8
  launcher:
    timeout_min: 240
    cpus_per_task: 8
    mem_gb: 16
