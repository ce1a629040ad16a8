# The top-level keys, their types and their defaults are those of RunSettings (cfxlab/runs/config/schema.py) and of the
# method's settings class. `cfxlab +experiment=NAME --cfg job` prints them all.
defaults:
  - schema/RunSettings@_global_
  - _self_
  - dataset: birds
  - model: small
  - method: cells
  - logger: wandb
  - launcher: null
  - row: null
  - override hydra/sweeper: study
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  job:
    name: cfxlab
  output_subdir: null  # run.json holds the config, and a rejected run must not overwrite it
  run:
    dir: outputs  # with this default, each run gets its own subdirectory
  sweep:
    dir: ${hydra.run.dir}
