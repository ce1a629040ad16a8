# @package _global_
# Cell swaps on the built-in synthetic birds. No download, no account.
limit: 64
distractors: 8
loss:
  lambda2: 0.51
  tolerance: 0.09
