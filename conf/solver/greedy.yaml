defaults:
  - /schema/Greedy@_here_
