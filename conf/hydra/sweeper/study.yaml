defaults:
  - sampler: grid

_target_: cfxlab.study.sweeper.StudySweeper
objectives: ${objectives}
params: null
queue: []  # points to enqueue first
n_trials: null  # null for a whole grid
n_jobs: null  # trials in a batch; null to derive it from the launcher
storage: null  # a database URL; null for SQLite in the sweep's directory
study_name: cfxlab
