defaults:
  - /schema/SmallJudgeSettings@_here_
  - _self_

size: ${generator.size}
epsilon: ${oc.select:perceptual.epsilon,1.0}
