defaults:
  - /schema/TransplantSolver@_here_
